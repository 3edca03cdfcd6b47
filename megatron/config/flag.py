"""Declares a dataclass field as a command-line flag: `hidden_size` is `--hidden-size`.

The field's type decides how it parses: `bool` is a switch, `Literal` lists the choices, `tuple[X, ...]` takes one
or more words, `tuple[X, Y]` that many, and `X | None` may stay unset. A field without a default is required.
"""

from collections.abc import Callable
from dataclasses import MISSING, field
from typing import Any


def flag(
    default: Any = MISSING, help: str = "", *, aliases: tuple[str, ...] = (), parse: Callable[[str], Any] | None = None
) -> Any:
    """`aliases` are other spellings, dashes included. `parse` reads the value from one word, or raises ValueError."""
    return field(default=default, metadata={"help": help, "aliases": aliases, "parse": parse})
