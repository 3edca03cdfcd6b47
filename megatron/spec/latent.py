"""Latent attention.

Every TP rank holds the matrices into the latents whole, and its heads' rows of those out of them.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace

from megatron.config import Config
from megatron.spec.attention import HeadsSpec, heads_at
from megatron.spec.sublayers import AffineSpec, NormSpec, Redone, Site
from megatron.spec.weights import Cut, Weight
from megatron.spec.workload import Workload


@dataclass(frozen=True)
class LatentSpec(HeadsSpec):
    ranks: tuple[int, int]  # of the queries' latent, or 0, and of the keys' and values'
    rotated: int  # the last entries of a query or key. The key's are the same for all heads.
    norms: tuple[NormSpec | None, NormSpec | None]  # of the latents

    module = "megatron.model.latent:LatentAttention"
    recomputable = *HeadsSpec.recomputable, "mla_up_proj"

    @property
    def expanded(self) -> int:
        """A head's entries that come from the keys' and values' latent."""
        return self.width - self.rotated + self.value_width

    def down(self) -> AffineSpec:
        """The queries' latent, the other, and the shared part of the key."""
        rows = {"q_down": self.ranks[0], "kv_down": self.ranks[1] + self.rotated}
        return AffineSpec(tuple(self._matrix(stem, rows[stem], self.hidden) for stem in rows if rows[stem]))

    def queries(self) -> AffineSpec:
        stem, inputs = ("q_up", self.ranks[0]) if self.ranks[0] else ("q", self.hidden)
        return AffineSpec((self._matrix(stem, self.heads * self.width, inputs, Cut(0, self.width)),))

    def keys_values(self) -> AffineSpec:
        return AffineSpec((self._matrix("kv_up", self.heads * self.expanded, self.ranks[1], Cut(0, self.expanded)),))

    def _matrix(self, stem: str, rows: int, columns: int, cut: Cut | None = None) -> Weight:
        name, shape = f"{self.name}.{stem}.weight", (rows, columns)
        return Weight(name, shape, layer=self.layer, std=self.stds[0], cut=cut, zero_class="attention")

    def inputs(self) -> list[AffineSpec]:
        return [self.down(), *(norm.parameters() for norm in self.norms if norm), self.queries(), self.keys_values()]

    def stored(self, workload: Workload) -> float:
        """Most kernels keep queries, keys, values and outputs at one width, and the narrower output is stored again."""
        widths = 2 * self.width + self.value_width if self._stays_narrow(workload) else 3 * self._padded
        inputs = widths * self.attending(workload) * workload.column
        return self.stored_before_heads(workload) + inputs + self.stored_output(workload) + self._copy(workload)

    @property
    def _padded(self) -> int:
        return max(self.width, self.value_width)

    def stored_output(self, workload: Workload) -> float:
        width = self.value_width if self._stays_narrow(workload) else self._padded
        return self.attending(workload) * width * workload.column

    def _copy(self, workload: Workload) -> float:
        """Returns the bytes that the last matmul stores, unless it shares them with the kernel."""
        shared = self._stays_narrow(workload) and workload.layout.cp == 1 and not workload.config.compute.fp8_format
        return 0 if shared else self.stored_after_heads(workload)

    def reruns(self, config: Config) -> bool:
        return config.parallel.recomputes("mla_up_proj")

    def redone(self, workload: Workload) -> Redone:
        """The rerun takes all that leads to the kernel, whose output is kept."""
        kernel = super().redone(workload)
        if not self.reruns(workload.config):
            return kernel
        freed = self.stored(workload) - self.stored_output(workload) - self._copy(workload) + kernel.freed
        down = sum(math.prod(weight.shape) for weight in self.down().weights) * workload.layout.tp
        up = sum(math.prod(each.weights[0].shape) for each in (self.queries(), self.keys_values()))
        matmuls = (down + up) / (down + up + self.hidden * self.inner_width)
        sent = 1 - self.value_width / (2 * (self.width + self.value_width))
        return Redone(freed, matmuls, kernel.attention, 0.5, sent, ("qkv_linear", "core_attn"))

    def stored_before_heads(self, workload: Workload) -> float:
        return sum(self.ranks) * workload.operand_column + sum(
            norm.size * workload.column + norm.stored(workload, norm.size) for norm in self.norms if norm
        )

    def _stays_narrow(self, workload: Workload) -> bool:
        """Says whether the kernel is cuDNN or FlashAttention, which store DeepSeek's values without padding."""
        fused = workload.config.compute.attention_backend not in ("unfused", "local", "math", "efficient")
        return workload.gpu and workload.element == 2 and fused and (self.width, self.value_width) == (192, 128)

    def sent(self, workload: Workload) -> Counter[str]:
        return Counter(CP=workload.part(self.heads) * 2 * (self.width + self.value_width))


def describe(site: Site) -> LatentSpec:
    model, common = site.model, heads_at(site)
    if common.rope:
        common = replace(common, rope=common.rope._replace(interleaved=True))

    def norm(stem: str, rank: int) -> NormSpec | None:
        if not (rank and model.qk_layernorm):
            return None
        epsilon = model.latent_norm_epsilon or model.norm_epsilon
        return site.norm(f"{common.name}.{stem}_norm", rank, zero_class="attention", epsilon=epsilon)

    ranks = model.q_lora_rank or 0, model.kv_lora_rank
    norms = norm("q", ranks[0]), norm("kv", ranks[1])
    return LatentSpec(**vars(common), ranks=ranks, rotated=model.rotated_width, norms=norms)
