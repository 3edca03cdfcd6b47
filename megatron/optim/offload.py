"""Passes master weights and moments that lie on the host through the device, where the usual kernels update them.

They travel in batches, through three staging buffers that take turns. While one batch is updated, the next arrives and
the one before goes home. The last batches are still on their way home when the next step begins.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from domino.host import Copy, Host
from megatron.fused.reference import Span
from megatron.spec.buckets import ALIGNMENT, STAGING_BUFFERS

Key = TypeVar("Key")
Groups = Iterable[tuple[Key, list[Span]]]


class HostSpan(Span):
    """A span whose master weights and moments are on the host. Its gradient and its copy are on the device."""


class _Batch(NamedTuple):
    staged: list[Span]
    pairs: list[tuple[Tensor, Tensor]]  # each staged tensor, and its home
    fetch: Copy


class Offload:
    def __init__(self, host: Host, device: torch.device, elements: int, dtypes: Sequence[torch.dtype]) -> None:
        """A staging buffer holds `elements` master weights and their moments, which have these `dtypes`."""
        self._host, self._device, self._elements = host, device, elements
        self._buffers = deque(
            [torch.empty(elements, dtype=dtype, device=device) for dtype in dtypes] for _ in range(STAGING_BUFFERS)
        )
        self._leaving: deque[Copy] = deque()

    def on_device(self, groups: Groups[Key]) -> Iterator[tuple[Key, list[Span]]]:
        """Returns the groups' spans in parts that are on the device. What the caller makes of each part goes home.

        The first fetches start now. Only one such iterator may be open, and it must be read to its end.
        """
        groups = list(groups)
        batches = ((key, batch) for key, spans in groups for batch in self._batches(spans))
        arriving: deque[tuple[Key, _Batch]] = deque()

        def fetch_next(after: Sequence[Copy] = ()) -> None:
            if found := next(batches, None):
                arriving.append((found[0], self._fetch(found[1], after)))

        def parts() -> Iterator[tuple[Key, list[Span]]]:
            for key, spans in groups:
                if resident := [span for span in spans if not isinstance(span, HostSpan)]:
                    yield key, resident
            while arriving:
                key, batch = arriving.popleft()
                batch.fetch.wait()
                yield key, batch.staged
                self._leaving.append(self._host.to_host([(home, staged) for staged, home in batch.pairs]))
                if len(self._leaving) > 1:  # the next fetch takes that one's buffer
                    self._leaving.popleft().wait()
                fetch_next()

        for _ in range(STAGING_BUFFERS - 1):
            fetch_next(after=self._leaving)  # which may still be writing what they read
        return parts()

    def joining(self, spans: Sequence[Span]) -> Callable[[], Tensor]:
        """Starts to fetch these spans' first moments. The result returns a copy of them on the device, end to end."""
        moments = [span.moments[0] for span in spans]
        if not any(isinstance(span, HostSpan) for span in spans):
            return lambda: torch.cat(moments)
        sizes = [len(each) for each in moments]
        joined = torch.empty(sum(sizes), dtype=moments[0].dtype, device=self._device)
        fetch = self._host.to_device(list(zip(joined.split(sizes), moments)), after=self._leaving)

        def arrived() -> Tensor:
            fetch.wait()
            return joined

        return arrived

    def finish(self) -> None:
        """Waits until the host's buffers hold the last update, and may be written."""
        while self._leaving:
            self._leaving.popleft().finish()

    def _fetch(self, spans: list[Span], after: Sequence[Copy]) -> _Batch:
        """Takes the staging buffer that was used longest ago."""
        self._buffers.rotate()
        staged, pairs, start = [], list[tuple[Tensor, Tensor]](), 0
        for span in spans:
            homes, stop = (span.master, *span.moments), start + len(span.master)
            master, *moments = places = [column[start:stop] for column in self._buffers[0][: len(homes)]]
            staged.append(Span(master, span.grad, tuple(moments), span.copy))
            pairs += zip(places, homes)
            start = stop + -stop % ALIGNMENT
        return _Batch(staged, pairs, self._host.to_device(pairs, after))

    def _batches(self, spans: list[Span]) -> Iterator[list[Span]]:
        """Cuts the host's spans to fill staging buffers. Cuts are aligned, so a CPU's vector loops round as before."""
        batch, room = list[Span](), self._elements
        for span in (span for span in spans if isinstance(span, HostSpan)):
            start = 0
            while start < len(span.master):
                size = min(room, len(span.master) - start)
                batch.append(span.part(slice(start, start + size)))
                start, room = start + size, room - size - -size % ALIGNMENT
                if not room:
                    yield batch
                    batch, room = [], self._elements
        if batch:
            yield batch
