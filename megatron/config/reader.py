"""Turns a command line into field values, and collects every problem on the way; or answers its `--help`.

argparse would stop at the first problem, and takes `-1,0` for a flag, so words are grouped here: a word that starts
with `--` is a flag, and the words up to the next one are its values. A repeated flag keeps its last value.
"""

import difflib
import re
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from megatron.config.flag import Flag, flags_of, option, quoted
from megatron.config.foreign import ForeignFlag, foreign_flags
from megatron.errors import UserError

MOST_PROBLEMS = 50
HELP_COLUMN = 44
UNKNOWN = "look for its like with --help. If a fork of Megatron has it, the model may be another without it."
Section = TypeVar("Section")


@dataclass
class Reading:
    values: dict[str, Any] = field(default_factory=dict)
    foreign: list[tuple[ForeignFlag, list[str]]] = field(default_factory=list)  # accepted, but without effect
    empty: dict[str, str] = field(default_factory=dict)  # by flag, what is said of its empty word
    broken: set[str] = field(default_factory=set)  # fields whose problem is already reported
    problems: list[str] = field(default_factory=list)

    def build(self, section: type[Section]) -> Section:
        """A required field without a value is 0, so that the other sections can still be checked."""
        flags = [flag for flag in flags_of(cast(type, section)) if flag.required or flag.name in self.values]
        return section(**{flag.name: self.values.get(flag.name, 0) for flag in flags})

    def check(self, section: type) -> None:
        """Adds the section's own problems, without those that only follow from a value already reported."""
        if missing := [flag.name for flag in flags_of(section) if flag.required and flag.name not in self.values]:
            if absent := [option(name) for name in missing if name not in self.broken]:
                self.problems.append(f"Missing {', '.join(absent)}.")
            self.broken.update(missing)
        elif problems := getattr(self.build(section), "problems", None):
            reported = {option(name) for name in self.broken}
            self.problems += [text for text in problems() if not reported & set(re.findall(r"--[\w-]+", text))]


def read(argv: Sequence[str], sections: Iterable[type], *, foreign: bool, abbreviations: bool = False) -> Reading:
    """Reads a command line into the flags that these sections declare.

    Megatron's other flags are ignored or refused with `foreign`, and unknown without it.
    """
    flags = {
        spelling: flag for each in sections for flag in flags_of(each) for spelling in (flag.option, *flag.aliases)
    }
    others = foreign_flags() if foreign else {}
    reading = Reading()
    for name, words in _group(argv).items():
        longer = {flags[spelling].option for spelling in flags if abbreviations and spelling.startswith(name)}
        if not name:
            reading.problems.append(f"{quoted(' '.join(words))} follows no flag; flags start with two dashes.")
        elif name in flags or len(longer) == 1:
            _read_field(flags.get(name) or flags[longer.pop()], name, words, reading)
        elif name in others:
            _read_foreign(others[name], words, reading)
        elif len(reading.problems) <= MOST_PROBLEMS:
            meant = _nearest(name, [*flags, *others])
            if meant not in flags and meant in others and others[meant].rule.handling == "refused":
                meant = None
            hint = f"did you mean {meant}?" if meant else UNKNOWN
            reading.problems.append(
                f"Unknown flag {name if name.isprintable() and len(name) < 80 else quoted(name)}; {hint}"
            )
            if meant in flags and flags[meant].name not in reading.values:
                reading.broken.add(flags[meant].name)
    reading.broken -= reading.values.keys()
    return reading


def raise_problems(problems: Iterable[str]) -> None:
    distinct = list(dict.fromkeys(problems))
    if len(distinct) == 1:
        raise UserError(distinct[0])
    if distinct:
        count = len(distinct) if len(distinct) <= MOST_PROBLEMS else f"The first {MOST_PROBLEMS}"
        raise UserError("\n  - ".join([f"{count} problems with the flags:", *distinct[:MOST_PROBLEMS]]))


def _group(argv: Sequence[str]) -> dict[str, list[str]]:
    """Each flag's words, in order of last appearance. Words before the first flag are under the empty name."""
    groups: dict[str, list[str]] = {}
    name = ""
    for word in argv:
        word = word.removesuffix("\r")  # from a script saved with CRLF
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            groups.pop(name, None)
            groups[name] = [value] if equals else []
        elif word.strip() or name:
            groups.setdefault(name, []).append(word)
    return groups


def _read_field(flag: Flag, name: str, words: list[str], reading: Reading) -> None:
    # Empty words at the end may be an unset "$MORE_FLAGS", and no value of this flag.
    given = list(words)
    while given and not given[-1].strip():
        given.pop()
    reading.empty.pop(flag.option, None)
    if words and not given and flag.may_be_empty:
        reading.values.pop(flag.name, None)
        reading.empty[flag.option] = f"{name} is empty, and counts as not given"
        return
    if given and given != words and flag.items[-1:] == (...,):
        if flag.never_empty:  # it may as well be an unset "$SECOND_CORPUS"
            given = words
        reading.empty[flag.option] = f"{name} ends in an empty word, which is left out"
    try:
        reading.values[flag.name] = flag.read(given or words[: bool(flag.items)])
    except ValueError as error:
        reading.problems.append(f"{name} {error}.")
        reading.broken.add(flag.name)


def _read_foreign(flag: ForeignFlag, words: list[str], reading: Reading) -> None:
    words = [word for word in words if word.strip()] or words[: flag.values != "0"]
    try:
        flag.check(words)
    except ValueError as error:
        reading.problems.append(f"{flag.option} {error}.")
        return
    if flag.rule.handling == "refused" and not (flag.rule.needs or flag.changes_nothing(words)):
        reading.problems.append(flag.refusal)
    else:
        reading.foreign.append((flag, words))


def _nearest(name: str, known: Sequence[str]) -> str | None:
    plain = name[:80].lower().replace("_", "-")
    longer = sorted((spelling for spelling in known if len(plain) > 5 and spelling.startswith(plain)), key=len)
    matches = longer or difflib.get_close_matches(plain, known, n=1, cutoff=0.75)
    return matches[0] if matches else None


def explain(flag: Flag) -> str:
    """The flag's help, with its default and other spellings."""
    notes = [flag.help]
    if flag.required:
        notes.append("Required.")
    elif flag.default not in (None, ()) and flag.type is not bool:
        default = " ".join(map(str, flag.default)) if isinstance(flag.default, tuple) else flag.default
        notes.append(f"Default: {default}.")
    if flag.aliases:
        notes.append(f"Also {', '.join(flag.aliases)}.")
    return " ".join(notes)


def title(section: type) -> str:
    return (section.__doc__ or "Flags").strip().splitlines()[0]


def help_text(about: str, sections: Iterable[type], topic: Sequence[str] = ()) -> str:
    """Returns the help. With a `topic`, it has only the flags whose group, name or help has one of its words."""
    width = max(min(shutil.get_terminal_size((120, 24)).columns, 120), 80)
    blocks = [] if topic else [about.strip()]
    for section in sections:
        lines = []
        for flag in flags_of(section):
            text = f"{title(section)} {flag.option} {explain(flag)}".lower()
            if topic and not any(word.lower() in text for word in topic):
                continue
            usage, indent = f"  {flag.option} {flag.placeholder}".ljust(HELP_COLUMN), " " * HELP_COLUMN
            if not usage.endswith("  "):
                lines.append(usage.rstrip())
                usage = indent
            lines += textwrap.wrap(
                explain(flag), width, initial_indent=usage, subsequent_indent=indent, break_on_hyphens=False
            )
        if lines:
            blocks.append("\n".join([f"{title(section)}:", *lines]))
    return "\n\n".join(filter(None, blocks)) or f"No flag mentions {' '.join(topic)}."


def exit_if_help_is_asked(argv: Sequence[str], about: str, sections: Iterable[type]) -> None:
    for at, word in enumerate(argv):
        if word in ("--help", "-h"):
            topic = [each for each in argv[at + 1 : at + 2] if not each.startswith("-")]
            print(help_text(about, sections, topic), flush=True)
            raise SystemExit(0)
