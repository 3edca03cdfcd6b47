"""Which rank holds what, worked out from the flags alone, with no process group and no PyTorch.

Ranks count up through TP, then CP, DP and PP. The experts count the ranks of a stage again, in Megatron's order:

    etp      an expert's width     by default the TP ranks; if not, the experts are *folded* over TP
    ep       the experts
    fsdp     ZeRO's shards
    replica  copies of all that

Other weights are cut over TP, so folding leaves them other parts of ep and fsdp: `dense_ep` and `dense_fsdp`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from megatron.config.job import Config
from megatron.config.parallel import Compression
from megatron.config.stages import Stages

WeightClass = Literal["attention", "expert", "dense"]
WEIGHT_CLASSES: tuple[WeightClass, ...] = ("attention", "expert", "dense")
Axes = tuple[str, ...]

_ATTENTION_AXES: dict[str, Axes] = {"ep": ("ep",), "fsdp": ("fsdp",), "both": ("fsdp", "ep"), "none": ()}


def kv_heads_of(heads: range, queries_per_kv: int) -> range:
    """The key-value heads that these query heads read. Neighbouring ranks may need the same one."""
    return range(heads.start // queries_per_kv, (heads.stop - 1) // queries_per_kv + 1) if heads else range(0)


def expert_tensor_size(config: Config) -> int:
    flags = config.parallel
    return (config.moe.num_experts and flags.expert_tensor_parallel_size) or flags.tensor_model_parallel_size


@dataclass(frozen=True)
class Layout:
    tp: int
    cp: int
    dp: int
    pp: int
    etp: int
    ep: int
    fsdp: int
    zero_stage: int
    attention_sharding: str
    stages: Stages

    @classmethod
    def of(cls, config: Config, world_size: int) -> Layout:
        flags = config.parallel
        tp, cp = flags.tensor_model_parallel_size, flags.context_parallel_size
        pp, ep = flags.pipeline_model_parallel_size, flags.expert_model_parallel_size
        dp, etp = world_size // (tp * cp * pp), expert_tensor_size(config)
        return cls(
            tp=tp,
            cp=cp,
            dp=dp,
            pp=pp,
            etp=etp,
            ep=ep,
            fsdp=(flags.zero_stage and flags.fsdp_size) or world_size // (etp * ep * pp),
            zero_stage=flags.zero_stage,
            attention_sharding=flags.attention_weight_sharding or ("ep" if ep > 1 else "fsdp"),
            stages=Stages.of(config),
        )

    @property
    def world_size(self) -> int:
        return self.tp * self.cp * self.dp * self.pp

    @classmethod
    def compressible(cls, config: Config) -> Compression:
        """What this job sends at all."""
        it = cls.of(config, config.world_size)
        return Compression(
            it.tp * it.cp * it.etp * it.ep * it.pp > 1, it.dp * it.cp * it.tp > min(it.tp, it.etp * it.ep)
        )

    @property
    def folded(self) -> bool:
        """Each TP rank then routes its own part of the tokens, and holds all of a shared expert."""
        return self.etp != self.tp

    @property
    def dispatch_axes(self) -> Axes:
        """Returns the axes along which a token travels to its experts.

        Unfolded, the other ETP ranks send it themselves.
        """
        return ("etp", "ep") if self.folded else ("ep",)

    @cached_property
    def _axes(self) -> dict[str, tuple[int, int]]:
        """Each one's stride and size."""
        tp, stage, experts = self.tp, self.tp * self.cp * self.dp, self.etp * self.ep
        both, copy = math.lcm(tp, experts), experts * self.fsdp
        spans = {
            "tp": (1, tp),
            "cp": (tp, tp * self.cp),
            "dp": (tp * self.cp, stage),
            "pp": (stage, self.world_size),
            "etp": (1, self.etp),
            "ep": (self.etp, experts),
            "fsdp": (experts, copy),
            "replica": (copy, stage),
            "dense_ep": (tp, both),
            "dense_fsdp": (both, copy),
        }
        return {axis: (start, stop // start) for axis, (start, stop) in spans.items()}

    def coordinates(self, rank: int) -> dict[str, int]:
        return {axis: rank // stride % size for axis, (stride, size) in self._axes.items()}

    def size(self, axes: Axes) -> int:
        return math.prod(self._axes[axis][1] for axis in axes)

    def group(self, axes: Axes, rank: int) -> tuple[int, ...]:
        """The ranks that differ from this one only along `axes`, in order."""
        ranks = [rank]
        for stride, size in sorted(self._axes[axis] for axis in axes):
            ranks = [each + (index - rank // stride % size) * stride for index in range(size) for each in ranks]
        return tuple(ranks)

    def groups(self, axes: Axes) -> list[tuple[int, ...]]:
        """Every such set of ranks."""
        spans = [self._axes[axis] for axis in axes]
        firsts = (rank for rank in range(self.world_size) if not any(rank // stride % size for stride, size in spans))
        return [self.group(axes, rank) for rank in firsts]

    def shard_axes(self, kind: WeightClass) -> Axes:
        """The axes over which ZeRO cuts this class's state."""
        if self.zero_stage == 0:
            return ()
        if kind == "expert":
            return ("fsdp",)
        chosen = self.attention_sharding if kind == "attention" and self.zero_stage == 3 else "both"
        return self._dense(_ATTENTION_AXES[chosen])

    def replica_axes(self, kind: WeightClass) -> Axes:
        """The other axes over which its gradients are summed."""
        data = ("fsdp",) if kind == "expert" else self._dense(("fsdp", "ep"))
        return tuple(axis for axis in (*data, "replica") if axis not in self.shard_axes(kind))

    def _dense(self, axes: Axes) -> Axes:
        return tuple(f"dense_{axis}" for axis in axes) if self.folded else axes

    def bucket_axes(self, kind: WeightClass) -> tuple[Axes, ...]:
        """Returns the shard axes and the replica axes that have several ranks.

        Classes that agree in them share a bucket.
        """
        kinds = self.shard_axes(kind), self.replica_axes(kind)
        return tuple(tuple(axis for axis in axes if self.size((axis,)) > 1) for axes in kinds)

    @property
    def chunks(self) -> int:
        """Virtual stages on each pipeline rank."""
        return self.stages.chunks

    def stage_layers(self) -> list[range]:
        return self.stages.cut()
