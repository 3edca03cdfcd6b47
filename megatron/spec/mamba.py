"""Mamba-2 (arXiv 2405.21060). A token decays each head's state, and adds to it. B is the key, and C the query.

A group of heads shares B, C and a norm. TP ranks that share a group each hold its B and C, and sum the norm's squares.
"""

import math
from dataclasses import dataclass

from megatron.spec.recurrent import Channels, ScanSpec, Uniform
from megatron.spec.sublayers import NormSpec, Site
from megatron.spec.weights import Cut, Stack

STEPS = 0.001, 0.1  # the first steps are spread evenly between these, on a logarithmic scale


def _bias_for(log_step: float) -> float:
    """Returns the number whose softplus is the step."""
    return math.log(math.expm1(math.exp(log_step)))


@dataclass(frozen=True)
class MambaSpec(ScanSpec):
    module = "megatron.model.recurrent.mamba:Mamba"
    filter_bias = True
    library_temporaries = 4, 6, 0, 4
    chunked_temporaries = 4, 6, 5, 3

    def projected(self) -> list[Channels]:
        keys, values = Cut(0, self.key_width, self.per_key), Cut(0, self.width)
        return [{"x": values, "b": keys, "c": keys}, {"dt": Cut(0)}, {"z": values}]

    def head_numbers(self) -> Stack:
        steps = Uniform(math.log(STEPS[0]), math.log(STEPS[1]), _bias_for)
        return self.decay_rates(), self.per_head("dt_bias", steps), self.per_head("skip", 1.0)

    def flops(self, length: int, causal: bool) -> float:
        """A token decays, writes and reads each number of the state: 7 FLOPs in forward."""
        return super().flops(length, causal) + 3 * 7 * self.heads * self.key_width * self.width


def describe(site: Site) -> MambaSpec:
    model, name = site.model, site.name("mamba")
    heads, width, epsilon = model.mamba_heads, model.mamba_head_dim, model.gated_epsilon("M")
    return MambaSpec(
        name,
        site.layer,
        hidden=model.hidden_size,
        heads=heads,
        width=width,
        taps=model.mamba_conv_kernel_dim,
        stds=site.stds,
        key_heads=model.mamba_num_groups,
        key_width=model.mamba_state_dim,
        norm=NormSpec(f"{name}.norm", site.layer, heads * width, False, epsilon, False, "attention", Cut(0, width)),
    )
