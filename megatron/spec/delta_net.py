"""Gated DeltaNet (arXiv 2412.06464). A token decays each head's state, and corrects what it answers to its key."""

from dataclasses import dataclass

from megatron.config import Config
from megatron.spec.recurrent import CHUNK, Channels, ScanSpec, has_library
from megatron.spec.sublayers import Redone, Site
from megatron.spec.weights import Cut, Stack
from megatron.spec.workload import Workload


@dataclass(frozen=True)
class DeltaNetSpec(ScanSpec):
    highest_rate: float  # at which a token corrects the state

    module = "megatron.model.recurrent.delta_net:DeltaNet"
    recomputable = "gdn", "gdn_norm_out"
    library_temporaries = 6, 4, 0, 2
    chunked_temporaries = 10, 8, 8, 4

    def projected(self) -> list[Channels]:
        """`b` gives a token's rate, and `a` its decay."""
        keys, values = Cut(0, self.key_width, self.per_key), Cut(0, self.width)
        return [{"q": keys, "k": keys, "v": values}, {"b": Cut(0), "a": Cut(0)}, {"z": values}]

    def head_numbers(self) -> Stack:
        return self.decay_rates(), self.per_head("dt_bias", 1.0)

    def flops(self, length: int, causal: bool) -> float:
        """A token decays, reads, writes and again reads each number of the state."""
        return super().flops(length, causal) + 6 * 4 * self.heads * self.key_width * self.width

    def stored(self, workload: Workload) -> float:
        """The decays and rates are kept too, and by fla-core the inverse of each chunk's triangle."""
        inverse = CHUNK * workload.element if has_library(workload) else 0
        return super().stored(workload) + self._head_tokens(workload) * (5 * workload.wide_element + inverse)

    def reruns(self, config: Config) -> bool:
        return config.parallel.recomputes("gdn")

    def reruns_gate(self, config: Config) -> bool:
        return config.parallel.recomputes("gdn_norm_out")

    def redone(self, workload: Workload) -> Redone:
        if self.reruns(workload.config):
            rows = sum(self.rows(cut) for channels in self.projected() for cut in channels.values())
            return Redone(self.stored(workload), rows / (rows + self.inner_width), attention=1, between=0.7, sent=1)
        if self.reruns_gate(workload.config):
            return Redone(workload.part(self.heads) * self.width * workload.operand_column, between=0.2)
        return Redone()


def describe(site: Site) -> DeltaNetSpec:
    model, name, width = site.model, site.name("delta_net"), site.model.linear_value_head_dim
    return DeltaNetSpec(
        name,
        site.layer,
        hidden=model.hidden_size,
        heads=model.linear_num_value_heads,
        width=width,
        taps=model.linear_conv_kernel_dim,
        stds=site.stds,
        key_heads=model.linear_num_key_heads,
        key_width=model.linear_key_head_dim,
        norm=site.norm(f"{name}.norm", width, plus_one=False, epsilon=model.gated_epsilon("G"), zero_class="attention"),
        highest_rate=2.0 if model.linear_allow_neg_eigval else 1.0,
    )
