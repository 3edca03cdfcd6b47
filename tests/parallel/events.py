"""Records one rank's collectives and matrix products in the order in which they are issued."""

from typing import NamedTuple

from torch.utils._python_dispatch import TorchDispatchMode

from domino.link import Launch
from megatron.tools.selfcheck.compare import RATES, build_engine, random_batches

PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "_grouped_mm")


class Product(NamedTuple):
    slice: int | None
    sizes: frozenset[int]  # of its operands' dims


class Flight(NamedTuple):
    launch: Launch
    under: list[Product]  # issued after the launch and before the wait


class Recorder(TorchDispatchMode):
    """Matmuls are seen at PyTorch's dispatcher, so a turn in which a slice computes nothing hides nothing."""

    def __init__(self, link, experts):
        super().__init__()
        self.link, self.flights, self.open, self.experts = link, [], {}, experts
        link.observers.append(self.note)

    def note(self, event, launch):
        if event == "launch":
            self.open[launch.number] = flight = Flight(launch, [])
            self.flights.append(flight)
        elif event == "wait":
            del self.open[launch.number]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in PRODUCTS or "attention" in name:
            sizes = frozenset(size for arg in args for size in getattr(arg, "shape", ()))
            router = name in PRODUCTS and self.experts in sizes  # too small to hide anything
            for flight in () if router else self.open.values():
                flight.under.append(Product(self.link.slice, sizes))
        return func(*args, **(kwargs or {}))


def record_step(case, mesh):
    engine = build_engine(case, mesh)
    batches = random_batches(case.config, case.micro_batches, dp_rank=mesh.dp.rank, device=mesh.device)
    with Recorder(mesh.link, case.config.moe.num_experts) as recorder:
        engine.step(batches, 0, RATES)
    assert not recorder.open, "a collective was never waited for"
    return recorder.flights
