"""--metrics-file: one JSON object a line, appended, at full precision."""

import json
import math
import os
from pathlib import Path
from typing import Any

from megatron.errors import UserError
from megatron.trainer.records import Evaluation, Step


class MetricsFile:
    """Unbuffered, so that a row reaches the file before its iteration's checkpoint, and survives any kill."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.file = self.path.open("ab", buffering=0)
            torn = self.path.is_file() and self.path.stat().st_size > 0 and self._last_byte() != b"\n"
        except OSError as error:
            raise self._unwritable(error) from None
        if torn:  # a full disk or a crashed host cut the last row short
            self._write(b"\n")

    def step(self, step: Step) -> None:
        row = vars(step) | {"extra": None} | step.extra
        self._row({name: value for name, value in row.items() if value not in (None, {})})

    def evaluation(self, result: Evaluation) -> None:
        row: dict[str, Any] = {"iteration": result.iteration, f"{result.part}_loss": result.loss}
        row["consumed_samples"] = result.consumed_samples
        self._row(row | ({"valid_set": result.name} if result.name else {}))

    def close(self) -> None:
        self.file.close()

    def _row(self, row: dict[str, Any]) -> None:
        self._write(json.dumps(finite(row)).encode() + b"\n")

    def _write(self, text: bytes) -> None:
        try:
            while text:
                text = text[self.file.write(text) :]
        except OSError as error:
            raise self._unwritable(error) from None

    def _last_byte(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read()

    def _unwritable(self, error: OSError) -> UserError:
        return UserError(
            f"--metrics-file {self.path} cannot be written ({error.strerror}). Fix that, or name another file."
        )


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
