"""LFM2's gated short convolution: c * conv(b * x). It has no state but its history, and each channel is a head."""

from dataclasses import dataclass

from megatron.spec.recurrent import Channels, RecurrentSpec
from megatron.spec.sublayers import Site
from megatron.spec.weights import Cut
from megatron.spec.work import Kernel, Work
from megatron.spec.workload import Workload

PRODUCT = Kernel(9, 4)


@dataclass(frozen=True)
class ShortConvSpec(RecurrentSpec):
    module = "megatron.model.recurrent.short_conv:ShortConv"

    def projected(self) -> list[Channels]:
        return [{"x": Cut(0)}, {"b": Cut(0)}, {"c": Cut(0)}]

    def stored(self, workload: Workload) -> float:
        """Both products keep their factors, and the convolution and the last matmul their inputs."""
        return workload.part(self.heads) * (5 * workload.column + workload.operand_column)

    def add_work(self, work: Work) -> None:
        super().add_work(work)
        work.run(PRODUCT, work.workload.part(self.heads) * work.workload.column, times=2)


def describe(site: Site) -> ShortConvSpec:
    hidden, taps = site.model.hidden_size, site.model.short_conv_kernel_dim
    return ShortConvSpec(site.name("short_conv"), site.layer, hidden, hidden, 1, taps, site.stds)
