"""From the data flags to what each part reads: which files, which of their sequences, and with what weight."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal

from megatron.config.data import DataConfig
from megatron.data.blend_words import Word, from_flag, from_json, from_text, is_prefix
from megatron.data.indexed import TokenFile
from megatron.errors import UserError

Part = Literal["train", "valid", "test"]
PARTS: tuple[Part, ...] = ("train", "valid", "test")


@dataclass(frozen=True)
class Source:
    file: TokenFile
    sequences: range
    weight: float | None

    @property
    def tokens(self) -> int:
        return self.file.start(self.sequences.stop) - self.file.start(self.sequences.start)


class Blends:
    """What the flags give each part, before any file is opened."""

    def __init__(self, config: DataConfig) -> None:
        self._shares = config.shares
        self.splits = bool(config.data_path or config.data_args_path)
        if config.data_args_path:
            self._blends = dict.fromkeys(map(str, PARTS), from_text(config.data_args_path))
        elif config.data_path:
            self._blends = dict.fromkeys(PARTS, from_flag("--data-path", config.data_path))
        elif config.per_split_data_args_path:
            self._blends = from_json(config.per_split_data_args_path, PARTS)
        else:
            self._blends = {p: from_flag(f"--{p}-data-path", getattr(config, f"{p}_data_path")) for p in PARTS}
        if not any(blend.words for blend in self._blends.values()):
            where = f"{self._blends['train'].origin} is empty" if config.given_sources else "No data is given"
            raise UserError(f"{where}. Pass --data-path PREFIX, or --mock-data to try without any.")

    def of(self, part: Part) -> list[tuple[float | None, Word, str]]:
        """Returns each dataset's weight, its path, and the flag or file that gave it."""
        if self.splits and self._shares[PARTS.index(part)] == 0:
            return []
        blend = self._blends[part]
        return [(weight, word, blend.origin) for weight, word in blend.weighted()]

    def share_of(self, part: Part, count: int) -> range:
        """Returns which of a dataset's `count` entries belong to this part."""
        if not self.splits:
            return range(count)
        low, high = list(accumulate(self._shares, initial=0.0))[PARTS.index(part) :][:2]
        return range(round(low * count), round(high * count))


class Sources:
    """Opens each file once, when a part first needs it."""

    def __init__(self, config: DataConfig, must_evaluate: bool = False) -> None:
        self.config, self._must_evaluate = config, must_evaluate
        self.files: dict[str, TokenFile] = {}
        self._blends = Blends(config)

    def _open(self, prefix: Word, origin: str) -> TokenFile:
        if not prefix.plain and not is_prefix(prefix.text):
            why = "which is no dataset's path" if prefix.text.isprintable() else "with a character that does not print"
            raise UserError(f"{origin} has {prefix}, {why}. Type it again.")
        if prefix.text not in self.files:
            try:
                self.files[prefix.text] = TokenFile(prefix.text)
            except UserError as error:
                raise UserError(f"{origin}{f', line {prefix.line}' if prefix.line else ''}: {error}") from None
        return self.files[prefix.text]

    def of(self, part: Part) -> list[Source]:
        """Returns this part's sources, which are none if the flags give it no data."""
        sources = []
        for weight, prefix, origin in self._blends.of(part):
            file = self._open(prefix, origin)
            source = Source(file, self._blends.share_of(part, len(file)), weight)
            if source.tokens <= 0:
                file.verify()
                if file.start(len(file)) == 0:
                    raise UserError(f"{prefix} holds no tokens. Leave it out of {origin}.")
                whole = f"pass --{part}-data-path in place of --data-path and --split, to read whole files"
                raise UserError(
                    f"--split {self.config.split or '969,30,1'} leaves the {part} part of {prefix} empty: the file has "
                    f"{len(file):,} sequences. Give {part} a larger share or 0, as in --split 90,10,0"
                    + ("." if part == "train" else f", or {whole if self._must_evaluate else 'pass --eval-iters 0'}.")
                )
            sources.append(source)
        if len(sources) == 1 and not self._blends.splits:
            return [replace(sources[0], weight=None)]
        return sources
