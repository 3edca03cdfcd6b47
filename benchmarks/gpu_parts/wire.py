"""An emulated link: it gives a muted link's collectives the time, and the multiprocessors, that real ones would take.

Each collective launches a kernel on a side stream, which holds some multiprocessors for 10 microseconds plus its bytes
over the bus bandwidth. The wait for the collective waits for that kernel. It moves no memory. A CUDA graph gets the
event nodes that a real job's has: NCCL's two around each collective, and the link's two around each timed wait.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from domino.fused.common import INTERPRETED
from domino.link import Event, Launch, Link

LATENCY_NS = 10_000
MULTIPROCESSORS = {360: 24, 150: 8, 45: 4}  # by GB/s, as NCCL would take
# Like NCCL's, each block takes 80 KiB of shared memory, so that no block of cuBLAS's fits beside it.
STAGES, EDGE = 5, tl.constexpr(64)


@triton.jit(do_not_specialize=["nanoseconds", "steps"])
def _hold(TILES: tl.tensor, nanoseconds: tl.int64, steps: tl.int64) -> None:
    """`steps` is 0. Triton gives shared memory only to work that needs it, so the matmul is there to claim some."""
    now = globaltimer()
    end = now + nanoseconds
    while now < end:
        tl.inline_asm_elementwise("nanosleep.u32 200; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)
        now = globaltimer()
    if steps > 0:
        tile, total = (
            TILES + tl.arange(0, EDGE)[:, None] * EDGE + tl.arange(0, EDGE),
            tl.zeros((EDGE, EDGE), tl.float32),
        )
        for step in range(steps):
            total = tl.dot(tl.load(tile + 2 * step * EDGE * EDGE), tl.load(tile + (2 * step + 1) * EDGE * EDGE), total)
        tl.store(TILES, tl.sum(total))


def hold(multiprocessors: int, nanoseconds: int, device: torch.device) -> None:
    if not INTERPRETED:  # the interpreter has no clock
        tiles = torch.empty(0, dtype=torch.float16, device=device)
        _hold[(multiprocessors,)](tiles, nanoseconds, 0, num_warps=16, num_stages=STAGES)


def nanoseconds(launch: Launch, gbs: float) -> int:
    ranks = len(launch.ranks)
    return LATENCY_NS + int(launch.bytes * (ranks - 1) / ranks * (2 if launch.kind == "all_reduce" else 1) / gbs)


@cache
def _side_stream(high_priority: bool) -> tuple[torch.cuda.Stream, torch.cuda.Event]:
    """Returns the stream, and the event with which NCCL would order a graph's collectives against all others."""
    stream, order = torch.cuda.Stream(priority=-high_priority), torch.cuda.Event(external=True)
    order.record(stream)
    return stream, order


@contextmanager
def emulated(link: Link, gbs: int, high_priority: bool) -> Iterator[None]:
    """Applies to the collectives of TP, Ulysses and the experts. A graph keeps the link that it was captured on."""
    (side, order), plain_wait = _side_stream(high_priority), link.wait
    works: dict[int, Any] = {}

    def observe(event: Event, launch: Launch | None) -> None:
        if event != "launch" or launch is None or launch.group not in ("tp", "cp", "ep") or launch.slice is None:
            return
        captured = torch.cuda.is_current_stream_capturing()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            if captured:
                order.wait()
            hold(MULTIPROCESSORS[gbs], nanoseconds(launch, gbs), side.device)
            if captured:
                order.record()
        works[launch.number] = SimpleNamespace(wait=side.record_event().wait)

    def wait(launch: Launch, work: Any, on_stream: bool) -> None:
        plain_wait(launch, works.pop(launch.number, work), on_stream)

    link.observers.append(observe)
    try:
        with mock.patch.object(link, "wait", wait):
            yield
    finally:
        link.observers.remove(observe)
