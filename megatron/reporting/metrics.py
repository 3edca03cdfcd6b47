"""--metrics-file: one JSON object a line, appended, at full precision."""

import json
import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron.errors import UserError
from megatron.reporting.records import Evaluation, Step

MOST_UNWRITTEN = 64 << 20  # bytes


class MetricsFile:
    """The file of JSON rows.

    It is unbuffered, so that a row reaches the file before its iteration's checkpoint, and survives any kill.

    A full disk does not stop the run. Rows wait in memory until there is room again.
    """

    def __init__(self, path: str, warn: Callable[[str], None]) -> None:
        self.path, self.warn = Path(path), warn
        self.unwritten, self.failed = bytearray(), False
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.file = self.path.open("ab", buffering=0)
            torn = self.path.is_file() and self.path.stat().st_size > 0 and self._last_byte() != b"\n"
        except OSError as error:
            raise UserError(f"{self._unwritable(error)} Fix that, or name another file.") from None
        if torn:  # a full disk or a crashed host cut the last row short
            self._write(b"\n")

    def step(self, step: Step) -> None:
        row = vars(step) | {"extra": None} | step.extra
        self._row({name: value for name, value in row.items() if value not in (None, {})})

    def evaluation(self, result: Evaluation) -> None:
        row: dict[str, Any] = {"iteration": result.iteration, f"{result.part}_loss": result.loss}
        row["consumed_samples"] = result.consumed_samples
        row |= {} if result.tokens is None else {f"{result.part}_tokens": result.tokens}
        self._row(row | ({"valid_set": result.name} if result.name else {}))

    def close(self) -> None:
        self._write(b"")
        with suppress(OSError):  # NFS reports a full disk once more
            self.file.close()

    def _row(self, row: dict[str, Any]) -> None:
        self._write(json.dumps(finite(row)).encode() + b"\n")

    def _write(self, text: bytes) -> None:
        if len(self.unwritten) < MOST_UNWRITTEN:
            self.unwritten += text
        try:
            while self.unwritten:
                del self.unwritten[: self.file.write(self.unwritten)]
        except OSError as error:
            if not self.failed:
                outcome = "The job goes on, and the rows are lost unless that is mended before it ends."
                self.warn(f"warning: {self._unwritable(error)} {outcome}")
            self.failed = True

    def _last_byte(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read()

    def _unwritable(self, error: OSError) -> str:
        return f"--metrics-file {self.path} cannot be written ({error.strerror})."


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
