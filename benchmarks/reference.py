"""Finds the reference link: the rate at which the layers' collectives, run alone, take half as long as the baseline.

On a limited link their time is inversely proportional to the rate, so one replay gives the rate for any baseline.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from benchmarks import private_link
from domino.link import Launch
from domino.tuner import slowest, timed
from megatron.errors import UserError
from megatron.parallel.mesh import Mesh

SHARE_OF_BOUND = 0.5
TOLERANCE, MOST_REPLAYS = 0.15, 3


def set_rate(mbit: float, mesh: Mesh) -> None:
    """Sets the rate of the limited link. Every rank must call it."""
    if mesh.rank == 0 and private_link.is_private():
        private_link.limit(mbit)
    slowest(0.0, mesh.device)


def belongs_to_layers(launch: Launch, zero_stage: int) -> bool:
    """Says whether it carries a layer's activations or, under ZeRO 3, each micro-batch's weights and gradients."""
    if launch.group in ("tp", "cp", "ep"):
        return launch.unit.startswith("layers")
    return zero_stage == 3 and launch.kind in ("all_gather", "reduce_scatter")


class Reference:
    """Finds the reference link's rate.

    Every rank makes one, from its own record of the same step and an estimate of a micro-batch's baseline.
    """

    def __init__(self, launches: Sequence[Launch], bound_seconds: float, mesh: Mesh, micro_batches: int = 1) -> None:
        self.mesh = mesh
        self.launches = [launch for launch in launches if belongs_to_layers(launch, mesh.layout.zero_stage)]
        del self.launches[len(self.launches) // micro_batches :]  # one micro-batch's will do
        if not self.launches:
            raise UserError("this job's layers have no collectives, so it has no reference link; use --links inf.")
        # Experts get uneven shares. The mean over ranks keeps the traffic, and makes every rank's buffers agree.
        totals = torch.tensor([launch.bytes for launch in self.launches])
        dist.all_reduce(totals)
        self.sizes = (totals // mesh.world.size).tolist()

        # To start from: each rank sends every other its share of a tensor, and twice in an all-reduce.
        self._megabits = 8e-6 * sum(
            total * (1 - 1 / len(launch.ranks)) * (2 if launch.kind == "all_reduce" else 1)
            for launch, total in zip(self.launches, totals.tolist())
        )
        for _ in range(MOST_REPLAYS):
            tried = self.rate(bound_seconds)
            self._megabits = tried * self.replay(tried)
            if abs(self.rate(bound_seconds) / tried - 1) <= TOLERANCE:
                return
        raise UserError(
            f"no rate makes this job's collectives take half of its {bound_seconds:.3f} s: they are too small for the "
            "link's speed to decide their time, or the machine is too busy. Use a larger model, or --links inf."
        )

    def rate(self, bound_seconds: float) -> float:
        """Returns the link's rate in Mbit/s."""
        return self._megabits / (SHARE_OF_BOUND * bound_seconds)

    def replay(self, mbit: float) -> float:
        """Seconds for the collectives alone, one after another, at this rate."""
        groups = {group.name: group for group in self.mesh.groups}
        buffer = torch.zeros(max(self.sizes) // 4 + self.mesh.world.size)

        def run() -> None:
            for launch, size in zip(self.launches, self.sizes):
                group = groups[launch.group]
                part = max(1, size // 4 // group.size)
                x, parts = buffer[: part * group.size], [part] * group.size
                if launch.kind == "all_to_all":
                    group.all_to_all(x, parts, parts).wait()
                else:
                    getattr(group, launch.kind)(x[:part] if launch.kind == "all_gather" else x).wait()

        set_rate(mbit, self.mesh)
        return timed(run, self.mesh.device)
