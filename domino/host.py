"""Buffers in the host's memory, and copies to and from them that run beside compute.

    buffer = host.buffer(x.numel(), x.dtype)
    saved = host.to_host([(buffer, x)])
    ...                                                     # compute, which may read x
    fetched = host.to_device([(y, buffer)], after=[saved])
    ...                                                     # more compute
    fetched.wait()

Each direction has a stream of its own, so both run at once. A copy can be captured in a CUDA graph, which must also
wait for it. On a CPU the buffer is an ordinary one, and a copy has ended when its launch returns.
"""

import mmap
import sys
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from domino.link import Launch, Link

Pairs = Sequence[tuple[Tensor, Tensor]]  # a target and its source, both contiguous and of one type


class PinningError(RuntimeError):
    """The system would not give or pin that much host memory."""


class _PinnedPages(mmap.mmap):
    """PyTorch's own pinned allocator rounds up to a power of two and never frees, so these are pinned directly."""

    address = 0

    def pin(self, address: int, device: torch.device) -> None:
        self.madvise(mmap.MADV_DONTFORK)  # a fork would copy pinned pages, or move them from under the device
        if code := int(torch.cuda.cudart().cudaHostRegister(address, len(self), 0)):
            raise OSError(f"CUDA's error {code}")
        self.address, self.device = address, device

    def __del__(self) -> None:
        if self.address and not sys.is_finalizing():  # a failed job's device may never finish
            torch.cuda.synchronize(self.device)  # a copy may still use them
            torch.cuda.cudart().cudaHostUnregister(self.address)


class Copy:
    """Copies in flight. It keeps their tensors alive until it has been waited for, which may be done again."""

    def __init__(self, link: Link, launch: Launch, pairs: Pairs, done: torch.cuda.Event | None) -> None:
        self._link, self._pairs, self.done = link, pairs, done
        self._launch: Launch | None = launch

    def wait(self) -> None:
        """Makes the current stream wait. Later work on it may read the targets, and overwrite or free the sources."""
        if self._launch is not None:
            self._link.wait(self._launch, self.done, on_stream=True)
            self._launch, self._pairs = None, ()

    def finish(self) -> None:
        """Makes the host wait too, as it must before it reads or writes the buffer itself."""
        self.wait()
        if self.done is not None:
            self.done.synchronize()


class Host:
    """One device's way to its host's memory."""

    def __init__(self, link: Link, device: torch.device) -> None:
        self._link, self._device = link, device

    def buffer(self, size: int, dtype: torch.dtype, *, pin: bool = True) -> Tensor:
        """Returns `size` zeros. Call it outside captures. Copies of a buffer that is not pinned stall the host."""
        if self._device.type != "cuda" or not size:
            return torch.zeros(size, dtype=dtype, device="meta" if self._device.type == "meta" else "cpu")
        try:
            pages = _PinnedPages(-1, size * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            buffer = torch.frombuffer(pages, dtype=dtype)
            if pin:
                pages.pin(buffer.data_ptr(), self._device)
        except OSError as error:
            cause = error.strerror or error
            raise PinningError(f"{size * dtype.itemsize:,} more bytes of host memory were refused ({cause})") from None
        return buffer

    def to_host(self, pairs: Pairs, after: Sequence[Copy] = ()) -> Copy:
        """Starts the copies when the current stream's work so far has ended, and the copies in `after`."""
        return self._start("to_host", pairs, after)

    def to_device(self, pairs: Pairs, after: Sequence[Copy] = ()) -> Copy:
        """Starts the copies when the current stream's work so far has ended, and the copies in `after`."""
        return self._start("to_device", pairs, after)

    @cached_property
    def _streams(self) -> dict[str, torch.cuda.Stream]:
        return {kind: torch.cuda.Stream(self._device) for kind in ("to_host", "to_device")}

    def _start(self, kind: str, pairs: Pairs, after: Sequence[Copy]) -> Copy:
        launch = self._link.record_copy(kind, sum(source.nbytes for _, source in pairs))
        if self._device.type != "cuda":
            _copy(pairs)
            return Copy(self._link, launch, pairs, None)
        stream = self._streams[kind]
        stream.wait_stream(torch.cuda.current_stream(self._device))
        for earlier in after:
            assert earlier.done is not None
            stream.wait_event(earlier.done)
        with torch.cuda.stream(stream):
            _copy(pairs)
        return Copy(self._link, launch, pairs, stream.record_event())


@torch.no_grad()
def _copy(pairs: Pairs) -> None:
    for target, source in pairs:
        target.copy_(source, non_blocking=True)
