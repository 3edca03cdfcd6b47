"""Operations in flight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from domino.link import Launch, Link


class Pending:
    """An operation in flight. It keeps its buffers alive until `wait`, which may be called more than once."""

    __slots__ = ("_finish", "_launch", "_link", "_result", "_work")
    two_steps = False

    def __init__(self, result: Tensor, link: Link, launch: Launch | None = None, work: Any = None) -> None:
        self._result, self._link, self._launch, self._work = result, link, launch, work
        self._finish: Callable[[Tensor], Tensor] | None = None

    def then(self, finish: Callable[[Tensor], Tensor]) -> Pending:
        """Has `wait` pass the result through `finish`."""
        earlier = self._finish
        self._finish = finish if earlier is None else lambda result: finish(earlier(result))
        return self

    def hand_over(self, stream: torch.cuda.Stream) -> Pending:
        """Prepares for `stream` to wait for this operation, whose launch and buffers are the current stream's.

        The allocator may then reuse the inputs only after the transfer, and the result only after `stream` has read it.
        """
        if self._work is None:
            stream.wait_stream(torch.cuda.current_stream())
        else:
            self._work.wait()
        self._result.record_stream(stream)
        return self

    def advance(self) -> Pending:
        """Waits for the step in flight, and launches the next one, if there is one."""
        self.wait()
        return self

    def wait(self) -> Tensor:
        if self._launch is not None:
            self._link.wait(self._launch, self._work, self._result.is_cuda)
            self._launch = self._work = None
        if self._finish is not None:
            self._result, self._finish = self._finish(self._result), None
        return self._result


class Unsent(Pending):
    """Stands in for an operation whose result nobody reads, with as many steps as that has."""

    def __init__(self, result: Tensor, link: Link, two_steps: bool = False) -> None:
        super().__init__(result, link)
        self.two_steps = two_steps


class TwoSteps(Pending):
    """The second is launched with the result of the first. A caller that wants it to overlap too calls `advance`."""

    __slots__ = ("_second", "_step")
    two_steps = True

    def __init__(self, first: Pending, second: Callable[[Tensor], Pending]) -> None:
        self._step = first
        self._second: Callable[[Tensor], Pending] | None = second

    def then(self, finish: Callable[[Tensor], Tensor]) -> Pending:
        if (second := self._second) is None:
            return self._step.then(finish)
        return TwoSteps(self._step, lambda first: second(first).then(finish))

    def advance(self) -> Pending:
        if self._second is not None:
            self._step, self._second = self._second(self._step.wait()), None
        return self._step

    def wait(self) -> Tensor:
        return self.advance().wait()
