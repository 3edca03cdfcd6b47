"""CUDA graphs of work that includes a link's collectives.

A replay launches the recorded kernels on the recorded addresses, and runs no Python. So the work must not read the
device or seed a generator, must wait for every collective that it starts, and must take whatever changes between
replays from tensors that stay where they are. The graphs of one recorder share their memory, and run one at a time.
A graph may leave a tensor to a later one only by way of `survivors` (domino/graph_memory.py).
"""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from domino import private
from domino.graph_memory import Survivors
from domino.link import Link, Tape


class Recorder:
    def __init__(self, link: Link, device: torch.device) -> None:
        self._link, self._device = link, device
        self._graphs: dict[Hashable, tuple[Any, Tape]] = {}
        self._unused: list[Any] = []
        self._pool: Any = None
        self._first_block = 0  # bytes
        self.survivors = Survivors(device)
        self._on_stream = False
        # Its own, since releasing a graph frees cuBLAS's workspace for that stream under any other graph that uses it.
        self._stream = torch.cuda.Stream(device)

    def __contains__(self, name: Hashable) -> bool:
        return name in self._graphs

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        """The stream of captures. Run the work on it once first: NCCL, cuBLAS and Triton set up at their first use."""
        if self._on_stream:
            yield
            return
        gc.collect()  # a leftover autograd node would tie its parameter to the stream that made it
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # what the allocator keeps for one stream or pool, no other can use
        self._on_stream = True
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._on_stream = False
            torch.cuda.synchronize(self._device)

    def start_pool_with(self, size: int) -> None:
        """Has the next pool of graphs begin as one block of so many bytes, from which tensors of any size are cut.

        Otherwise each tensor that finds no room takes a block of its own size. A capture gives no block back and cannot
        join two, so those that small tensors have left are lost to larger ones.
        """
        if torch.cuda.memory_stats(self._device)["max_split_size"] < 0:  # else the allocator would never cut it
            self._first_block = size

    def capture(
        self, name: Hashable, work: Callable[[], object], *, timed: bool, generators: Sequence[torch.Generator] = ()
    ) -> None:
        """Records `work` without running it. A `timed` graph measures its waits, at a few microseconds each.

        The work may draw from these `generators`. Without a name, only its effects on the host are wanted.
        """
        graph = torch.cuda.CUDAGraph(keep_graph=True) if name is None else torch.cuda.CUDAGraph()
        for generator in generators:
            private.register_generator(graph, generator)
        with self.on_stream(), self._link.taping(timed) as tape:
            self._record(graph, work)
        if name is None:
            self._unused.append(graph)  # resetting it now would free cuBLAS's workspace under the others
        else:
            self._graphs[name] = graph, tape

    def replay(self, name: Hashable, stands_for: int = 1) -> None:
        """Replays a graph, and counts its waits `stands_for` times, since its events keep only the last replay's."""
        graph, tape = self._graphs[name]
        graph.replay()
        self._link.replayed(tape, stands_for)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0]

    def release(self, *, keep_survivors: bool = False) -> None:
        for graph in (*(graph for graph, _ in self._graphs.values()), *self._unused):
            graph.reset()
        self._graphs.clear()
        self._unused.clear()
        self._pool, self._first_block = None, 0
        if keep_survivors:
            self.survivors.forget_addresses()
        else:
            self.survivors.release()

    def _record(self, graph: Any, work: Callable[[], object]) -> None:
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        # In the default mode, a CUDA call of any other thread, such as the data loader's, would spoil the capture.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            if self._first_block:
                size, self._first_block = self._first_block, 0
                torch.empty(size, dtype=torch.uint8, device=self._device)
            work()
        except BaseException:
            with suppress(RuntimeError):
                self._end(graph)
                graph.reset()
            raise
        self._end(graph)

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
