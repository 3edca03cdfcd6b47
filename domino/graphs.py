"""CUDA graphs of work that includes a link's collectives.

A replay launches the recorded kernels on the recorded addresses, and runs no Python. So the work must not read the
device or seed a generator, must wait for every collective that it starts, and must take whatever changes between
replays from tensors that stay where they are. The graphs of one recorder share their memory: they run one at a time,
and none may leave a result in memory that it allocated.
"""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from domino import private
from domino.link import Link, Tape


class Recorder:
    def __init__(self, link: Link, device: torch.device) -> None:
        self._link, self._device = link, device
        self._graphs: dict[Hashable, tuple[Any, Tape]] = {}
        self._pool: Any = None
        # Its own, since releasing a graph frees cuBLAS's workspace for that stream under any other graph that uses it.
        self._stream = torch.cuda.Stream(device)

    def __contains__(self, name: Hashable) -> bool:
        return name in self._graphs

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        """The stream of captures. Run the work on it once first: NCCL, cuBLAS and Triton set up at their first use."""
        gc.collect()  # a leftover autograd node would tie its parameter to the stream that made it
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # what the allocator keeps for one stream or pool, no other can use
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize(self._device)

    def capture(self, name: Hashable, work: Callable[[], object], *, timed: bool) -> None:
        """Records `work` without running it. A `timed` graph measures its waits, at a few microseconds each."""
        with self.on_stream(), self._link.taping(timed) as tape:
            self._graphs[name] = self._record(work), tape

    def replay(self, name: Hashable, stands_for: int = 1) -> None:
        """Its waits count `stands_for` times: a graph's events keep the times of its last replay only."""
        graph, tape = self._graphs[name]
        graph.replay()
        self._link.replayed(tape, stands_for)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0]

    def release(self) -> None:
        for graph, _ in self._graphs.values():
            graph.reset()
        self._graphs.clear()
        self._pool = None

    def _record(self, work: Callable[[], object]) -> Any:
        graph, self._pool = torch.cuda.CUDAGraph(), self._pool or torch.cuda.graph_pool_handle()
        # In the default mode, a CUDA call of any other thread, such as the data loader's, would spoil the capture.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):
                self._end(graph)
                graph.reset()
            raise
        self._end(graph)
        return graph

    def _end(self, graph: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError as error:
            # Some releases raise before they have told the allocator and the generator that the capture is over.
            private.leave_graph_pool(self._device, self._pool, error)
            with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                torch.zeros(1, device=self._device)
            graph.reset()  # the error's traceback keeps the graph alive, and with it the pool
            raise
