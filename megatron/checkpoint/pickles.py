"""Reads `torch.save` files and plain pickles as data, running no code from them.

A pickle calls whatever its globals name. Here every global becomes an inert record of its state, so
Megatron need not be installed and a hostile file has nothing to call. Tensors come back as `Stored`, and stay on
disk until a rank needs them. `torch.load` is not used: with `weights_only` it refuses Megatron's `Namespace`, and
without it runs TorchScript archives whatever unpickler it is given.
"""

import io
import math
import pickle
import pickletools
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.checkpoint import files
from megatron.checkpoint.checks import is_count
from megatron.checkpoint.pieces import Damaged, Shape, Stored
from megatron.data.descriptors import ByteRange

STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
}


class Inert:
    """Stands for any object. A dictionary state becomes attributes, and any other is kept as `inert_state`."""

    inert_state: Any = None

    def __init__(self, *args: Any, **keywords: Any) -> None:
        """A constructor's arguments are dropped."""

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"inert_state": state})

    def __setitem__(self, key: Any, value: Any) -> None:
        """Ignores the items of an unknown kind of dictionary."""

    def extend(self, items: Any) -> None:
        """Ignores the items of an unknown kind of list."""


class _Dictionary(dict[Any, Any]):
    """An OrderedDict, which takes attributes as a state dictionary's `_metadata` needs."""


@dataclass(frozen=True)
class _Storage:
    member: zipfile.ZipInfo
    dtype: torch.dtype


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, storage: Callable[..., Any] = Inert, tensor: Callable[..., Any] = Inert):
        _check_sizes(content)
        super().__init__(io.BytesIO(content), encoding="utf-8")
        self.storage, self.tensor = storage, tensor

    def persistent_load(self, saved_id: Any) -> Any:
        return self.storage(*saved_id)

    def find_class(self, module: str, name: str) -> Any:
        # Each is made anew, so a file that sets attributes on one changes nothing outside itself.
        known = {
            ("collections", "OrderedDict"): lambda *items: _Dictionary(*items),
            ("torch", "Size"): lambda sizes: tuple(sizes),
            ("torch._utils", "_rebuild_tensor_v2"): lambda *args: self.tensor(*args[:4]),
            ("torch._utils", "_rebuild_parameter"): lambda data, *_: data,
            ("torch._tensor", "_rebuild_from_type_v2"): lambda rebuild, _, args, __: rebuild(*args),
        }
        if module == "torch" and isinstance(dtype := STORAGE_TYPES.get(name, vars(torch).get(name)), torch.dtype):
            return dtype
        return known.get((module, name)) or type(name, (Inert,), {})


def _check_sizes(content: bytes) -> None:
    """The unpickler believes a length or an index before it has seen the data, so one wrong bit can cost gigabytes."""
    for code, argument, _ in pickletools.genops(content):  # which refuses a string that is longer than the rest
        if code.name in ("PUT", "LONG_BINPUT", "FRAME") and isinstance(argument, int) and argument > len(content):
            raise ValueError(f"{code.name} {argument} in {len(content)} bytes")


def read_pickle(path: Path) -> Any:
    with files.reading(path):
        return _unpickle(path, _Unpickler(path.read_bytes()))


def read_archive(path: Path, start: int = 0, length: int | None = None) -> Any:
    """The object in a `torch.save` file, or in `length` bytes of a file that are one."""

    def storage(_: str, dtype: Any, key: str, *__: Any) -> Any:
        return _Storage(members[f"data/{key}"], dtype) if isinstance(dtype, torch.dtype) else Inert()

    def tensor(held: Any, offset: int, shape: Shape, strides: Shape) -> Any:
        if not isinstance(held, _Storage):
            return Inert()
        if len(shape) != len(strides) or not all(map(is_count, (offset, *shape, *strides))):
            raise ValueError("a tensor's place or shape is no list of sizes")
        if math.prod(max(size, 1) for size in shape) > max(held.member.file_size, 1):
            return Inert()  # empty, or expanded from fewer values, and so no weight
        return Stored.whole(tuple(shape), held.dtype, lambda: _read_view(path, start, held, offset, shape, strides))

    with files.reading(path), path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file if length is None else ByteRange(file, start, length))
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            return _unpickle(path, _Unpickler(archive.read(members["data.pkl"]), storage, tensor))
        except (zipfile.BadZipFile, EOFError, RuntimeError, zlib.error) as error:
            raise Damaged(f"{path} is damaged, or is not from torch.save ({error}).") from None


def _unpickle(path: Path, unpickler: _Unpickler) -> Any:
    try:
        return unpickler.load()
    except (pickle.UnpicklingError, EOFError, MemoryError, OverflowError) as error:
        raise Damaged(f"{path} is damaged ({error}).") from None


def _read_view(path: Path, start: int, storage: _Storage, offset: int, shape: Shape, strides: Shape) -> Tensor:
    """Reads only the span that the tensor uses: under the distributed optimizer all weights share one storage."""
    member, width = storage.member, storage.dtype.itemsize
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)) if all(shape) else 0
    if member.compress_type != zipfile.ZIP_STORED or (offset + span) * width > member.file_size:
        raise Damaged(f"{path} is damaged: a tensor lies outside {member.filename}.")
    with files.reading(path), path.open("rb") as file:
        file.seek(start + member.header_offset + 26)  # the lengths of the name and the padding, in a local header
        first = start + member.header_offset + 30 + sum(int.from_bytes(file.read(2), "little") for _ in range(2))
    values = files.read_tensor(path, first + offset * width, (span,), storage.dtype)
    # The CRC covers a whole storage, and is 0 when the writer turned it off.
    if values.nbytes == member.file_size and member.CRC and zlib.crc32(files.bytes_of(values)) != member.CRC:
        raise Damaged(f"{path} is damaged: the checksum of a tensor at byte {first} does not match.")
    return values.as_strided(shape, strides)
