"""Reads a blend as people write it: on the command line, in a text file, or in a JSON file for each part."""

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from megatron.config.flag import quoted
from megatron.errors import UserError

LARGEST_FILE = 2**24  # characters; about 100,000 datasets
MEANT_AS_WEIGHT = re.compile(r"[-+.,]?\d[\d.,]*[%:;]?")


@dataclass(frozen=True, slots=True)
class Word:
    text: str
    line: int | None = None  # in a text file

    def __str__(self) -> str:
        return (self.text if self.plain else quoted(self.text)) + (f" (line {self.line})" if self.line else "")

    @property
    def plain(self) -> bool:
        """Says whether a message can show it as it is."""
        return self.text.isprintable() and len(self.text) < 500

    @property
    def number(self) -> float | None:
        try:
            return float(self.text)
        except ValueError:
            return None


@dataclass(frozen=True)
class BlendWords:
    origin: str  # the flag or file, for messages
    words: Sequence[Word] = ()

    def weighted(self) -> list[tuple[float | None, Word]]:
        """Reads a blend that is written as `W1 P1 W2 P2 ...` or `P1 P2 ...`."""
        words, weights = self.words, [word.number for word in self.words[::2]]
        if len(words) % 2 == 0 and None not in weights:
            for word, weight in zip(words[::2], weights):
                if weight is None or not 0 < weight < math.inf:
                    raise self._refusal(f"the weight {word}. Weights must be above 0; leave an unused dataset out")
            if sum(filter(None, weights)) == math.inf:
                raise self._refusal("weights too large to add up. Only their ratios count, so scale them down")
            return list(zip(weights, words[1::2]))
        for word in words:
            if word.number is None and MEANT_AS_WEIGHT.fullmatch(word.text) and not is_prefix(word.text):
                raise self._refusal(f"{word}, which is no number. Write a weight as 0.7 or 70, and then a space")
        if stray := next((word for word in words if word.number is not None and not is_prefix(word.text)), None):
            raise self._refusal(f"{self._unpaired(stray)}. Put one weight before every prefix, or give none")
        return [(None, word) for word in words]

    def _unpaired(self, first_weight: Word) -> str:
        """Describes the first place where weights and prefixes stop alternating."""
        for weight, prefix in zip_longest(self.words[::2], self.words[1::2]):
            if weight.number is None:
                return f"a stray weight, {first_weight}, since {weight} has none"
            if prefix is None or (prefix.number is not None and not is_prefix(prefix.text)):
                break
        return f"a stray weight, {weight}, with no prefix after it"

    def _refusal(self, what: str) -> UserError:
        return UserError(f"{self.origin} has {what}.")


def is_prefix(text: str) -> bool:
    return os.path.isfile(f"{text}.idx")


def from_flag(flag: str, words: Sequence[str]) -> BlendWords:
    """A quoted shell variable passes the whole blend as one argument, which is split here."""
    if len(words) == 1 and not is_prefix(words[0]):
        parts = words[0].split()
        words = parts if parts and (Word(parts[0]).number is not None or is_prefix(parts[0])) else words
    return BlendWords(flag, [*map(Word, words)])


def from_text(path: str) -> BlendWords:
    """Reads a --data-args-path file. As in a shell script, # begins a comment, and a backslash may end a line."""
    flag, words = "--data-args-path", []
    for number, line in enumerate(_text(path, flag).split("\n"), start=1):
        for text in line.removeprefix("\ufeff").rstrip().removesuffix("\\").split():
            if text.startswith("#") and not is_prefix(text):
                break
            words.append(Word(text, number))
    return BlendWords(f"{flag} {path}", words)


def from_json(path: str, parts: Sequence[str]) -> dict[str, BlendWords]:
    flag = "--per-split-data-args-path"
    form = 'Write it like {"train": "0.7 web 0.3 code", "valid": ["held-out"], "test": null}.'
    text = _text(path, flag)
    try:
        pairs = json.loads(text, object_pairs_hook=tuple, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise UserError(f"{flag} {path}, line {error.lineno}: not valid JSON ({_mistake(error)}). {form}") from None
    except RecursionError:
        pairs = None
    if not isinstance(pairs, tuple):
        raise UserError(f"{flag} {path} must be a JSON object. {form}")
    found: dict[str, BlendWords] = {}
    for key, value in pairs:
        origin = f"{quoted(key)} in {flag} {path}"
        words = value.split() if isinstance(value, str) else value
        if words is None:
            continue
        if key not in parts or key in found:
            raise UserError(f"{origin} {'comes twice' if key in found else 'is no part of a run'}. {form}")
        if not isinstance(words, list) or not all(isinstance(word, str) and word.strip() for word in words):
            raise UserError(f"{origin} must be a string, or a flat list of weights and paths with none empty. {form}")
        found[key] = from_flag(origin, words)
    return {part: found.get(part, BlendWords(f"{flag} {path}")) for part in parts}


def _mistake(error: json.JSONDecodeError) -> str:
    """Names the usual typing mistakes, for which the parser's own message is seldom helpful."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if re.match(r",\s*[]}]", before[-1:] + after) or re.match(r",\s*[]}]", after):
        return "a comma before the closing bracket"
    if not before and not after:
        return "the file is empty"
    if after.startswith("```"):
        return "a Markdown fence"
    if after.startswith(("#", "//", "/*")):
        return "JSON has no comments"
    if after.startswith(("'", "“", "”")):
        return 'strings need plain " quotes'
    return f"{error.msg}, column {error.colno}"


def _text(path: str, flag: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(LARGEST_FILE + 1)
        if "\0" in text:  # UTF-16 without a byte-order mark
            raise UnicodeError
    except OSError as error:
        raise UserError(f"Cannot read {flag} {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise UserError(f"{flag} {path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > LARGEST_FILE:
        raise UserError(f"{flag} {path} is over the limit of {LARGEST_FILE:,} characters. Name the list of datasets.")
    return text
