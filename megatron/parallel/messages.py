"""The bytes in which hosts send each other values. They are JSON, so a peer's message can hold data and no code.

JSON's own values stand as they are. Any other value is an object with one key, which names its kind. A *record* is a
dataclass or a named tuple of this package. One that occurs again is sent once, which keeps a checkpoint's index small.
"""

import base64
import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
READERS: dict[str, Callable[[Any], Any]] = {
    **COLLECTIONS,
    "dict": dict,
    "bytes": base64.b64decode,
    "path": Path,
    "range": lambda ends: range(*ends),
}


def encode(value: object) -> bytes:
    numbers: dict[int, int] = {}  # of the records so far, by their identity

    def plain(value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        kind = type(value)
        if kind is list:
            return [plain(each) for each in value]
        if kind in COLLECTIONS.values():
            return {kind.__name__: [plain(each) for each in value]}
        if id(value) in numbers:
            return {"again": numbers[id(value)]}
        if (names := _fields(kind)) is not None:
            record = [kind.__module__, kind.__name__, *(plain(getattr(value, name)) for name in names)]
            numbers[id(value)] = len(numbers)
            return {"record": record}
        if isinstance(value, dict):
            return {"dict": [[plain(key), plain(each)] for key, each in value.items()]}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, Path):
            return {"path": str(value)}
        if isinstance(value, range):
            return {"range": [value.start, value.stop, value.step]}
        raise TypeError(f"a {kind.__name__} cannot be sent to another rank")

    return json.dumps(plain(value), separators=(",", ":")).encode()


def decode(content: bytes | bytearray) -> Any:
    records: list[Any] = []

    def read(tagged: dict[str, Any]) -> Any:
        ((kind, value),) = tagged.items()
        if kind == "again":
            return records[value]
        if kind == "record":
            records.append(_record(*value))
            return records[-1]
        return READERS[kind](value)

    return json.loads(content, object_hook=read)


def _fields(kind: Any) -> tuple[str, ...] | None:
    """Returns the names of a record's fields, or None if `kind` is not the class of a record."""
    if not (isinstance(kind, type) and kind.__module__.startswith("megatron.")):
        return None
    if dataclasses.is_dataclass(kind):
        return tuple(each.name for each in dataclasses.fields(kind))
    return getattr(kind, "_fields", None)


def _record(module: str, name: str, *values: Any) -> Any:
    """Builds a record without importing a module or running any code of its class."""
    kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if kind is None or (names := _fields(kind)) is None or len(names) != len(values):
        raise ValueError(f"another rank sent a {module}.{name}, which is no record that this rank knows")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, values)
    record = object.__new__(kind)
    vars(record).update(zip(names, values))
    return record
