"""What becomes of each flag of Megatron and its forks that is not a field here.

megatron_flags.tsv lists their names, arities and defaults; foreign.toml sorts them into three kinds:

- ignored: it cannot change the mathematics here, and a start-up line lists it;
- own format: it only picks a number format that we lack, and the same line says what runs in its place;
- refused: it would change what is trained, or save memory that we cannot. At its default value it changes nothing, so
  it passes. One that `needs` a feature is ignored in a job without that feature, where it has nothing to act on.
"""

import csv
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, cached_property
from importlib.resources import files
from typing import Any, Literal

from megatron.config.flag import check_count
from megatron.config.model import ModelConfig


@dataclass(frozen=True)
class Rule:
    handling: Literal["ignored", "own format", "refused"]
    why: str
    flags: str  # names without the dashes, or shell patterns; the first rule that matches wins
    needs: str = ""  # a key of `idle.features`
    harmless: Sequence[str] = ()  # values that mean what we do anyway
    memory: Literal["", "no more"] = ""  # set where the flags save memory in Megatron; `why` says why we need no more


@dataclass(frozen=True)
class ForeignFlag:
    option: str
    values: str  # a count, or argparse's + and *
    default: str  # "-" for none

    @cached_property
    def rule(self) -> Rule:
        name = self.option.removeprefix("--")
        return next(rule for rule in rules() if any(fnmatchcase(name, pattern) for pattern in rule.flags.split()))

    @property
    def refusal(self) -> str:
        return f"{self.option} is not supported: {self.rule.why}."

    def check(self, words: Sequence[str]) -> None:
        if self.values != "*":
            check_count(words, None if self.values == "+" else int(self.values))

    def changes_nothing(self, words: Sequence[str]) -> bool:
        text = " ".join(words)
        try:
            return text in self.rule.harmless or float(text) == float(self.default)
        except ValueError:
            return text == self.default != "-"


@dataclass(frozen=True)
class Unused:
    """What was given and reached no field."""

    flags: tuple[tuple[ForeignFlag, tuple[str, ...]], ...] = ()
    deepspeed_keys: tuple[str, ...] = ()
    missing_deepspeed_file: str | None = None
    empty: tuple[str, ...] = ()
    passed_over: tuple[tuple[str, str], ...] = ()  # fields that Megatron ignores in this kind of model, and why

    def own_formats(self) -> list[ForeignFlag]:
        """Returns the flags that ask for a number format that we lack."""
        return [
            flag for flag, words in self.flags if flag.rule.handling == "own format" and not flag.changes_nothing(words)
        ]


@cache
def rules() -> tuple[Rule, ...]:
    text = files(__package__).joinpath("foreign.toml").read_text(encoding="utf-8")
    return tuple(Rule(**rule) for rule in tomllib.loads(text)["rule"])


@cache
def foreign_flags() -> dict[str, ForeignFlag]:
    lines = files(__package__).joinpath("megatron_flags.tsv").read_text(encoding="utf-8").splitlines()
    return {row[0]: ForeignFlag(*row) for row in csv.reader(lines[1:], delimiter="\t")}


def pass_over(values: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    """Takes out of `values` the flags that would change the model here and not in Megatron. Returns each with why."""
    found = ModelConfig.passed_over(values)
    if any(name in values for name in ("swiglu", "quick_geglu", "squared_relu")):
        found["openai_gelu"] = "another flag sets the activation"
    return tuple((name, why) for name, why in found.items() if values.pop(name, None) is not None)
