"""Times alternatives against each other, on every rank at once.

Single timings on a shared machine swing by tens of percent, and the swings last for seconds. So contenders take
turns, one timing each per round, and are compared by their ratio within a round, in which a slow spell cancels.
A timing is the slowest rank's and every rank gets the same number, so all of them draw the same conclusion.
"""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

Name = TypeVar("Name")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Quartiles:
    low: float
    median: float
    high: float

    @staticmethod
    def of(values: Iterable[float]) -> "Quartiles":
        data = list(values)
        return Quartiles(*(data * 3 if len(data) == 1 else statistics.quantiles(data, n=4, method="inclusive")))

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def slowest(value: float, device: torch.device) -> float:
    """The largest of all ranks' values. It returns once every rank has called it and the device is idle."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    tensor = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def timed(work: Callable[[], object], device: torch.device) -> float:
    """Seconds from a common start until the last rank's device has finished `work`."""
    slowest(0.0, device)
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return slowest(time.perf_counter() - start, device)


def take_turns(contenders: Mapping[Name, Callable[[], Result]], rounds: int) -> Iterator[dict[Name, Result]]:
    """Calls each contender once per round, and yields each round's results.

    Every other round runs backwards, so that a machine that speeds up or slows down favours nobody.
    """
    for number in range(rounds):
        order = reversed(list(contenders)) if number % 2 else contenders
        results = {name: contenders[name]() for name in order}
        yield {name: results[name] for name in contenders}


def speed(rounds: Sequence[Mapping[Name, float]], name: Name, against: Name) -> Quartiles:
    """How many times as fast as `against` the contender `name` was, round by round."""
    return Quartiles.of(seconds[against] / seconds[name] for seconds in rounds)


def fastest(rounds: Sequence[Mapping[Name, float]], names: Sequence[Name]) -> Name:
    """The one of `names` that was fastest in a typical round. A tie goes to the earlier name."""
    return max(names, key=lambda name: speed(rounds, name, against=names[0]).median)
