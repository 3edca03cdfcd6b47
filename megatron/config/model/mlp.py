"""The flags of the MLP: its width and its activation."""

from dataclasses import dataclass, replace
from typing import Literal

from megatron.config.effects import LOGITS, TENSORS, Effect
from megatron.config.flag import flag, option
from megatron.config.model.base import LARGEST_FACTOR, WIDEST, BaseFlags

MLP_WIDTH = Effect(
    "tensors",
    lambda m: m.mlp_width,
    when=lambda m: any("mlp" in m.kinds_of(i, m.has_experts(i)) for i in range(m.num_layers)) or "-" in m.symbols,
)
ACTIVATION = Effect("logits", lambda m: m.activation)
GLU = replace(LOGITS, when=lambda m: m.gated)

Activation = Literal["swiglu", "geglu", "quick_geglu", "squared_relu", "xielu", "gelu_tanh", "gelu_erf"]
GATED = ("swiglu", "geglu", "quick_geglu")
ACTIVATIONS = (*GATED, "squared_relu", "xielu", "openai_gelu")  # the flags that choose one


@dataclass(frozen=True, kw_only=True)
class MlpFlags(BaseFlags):
    ffn_hidden_size: int | None = flag(
        None, "MLP width. Default: 4 x hidden, or about 8/3 x hidden with --swiglu.", MLP_WIDTH, least=1, most=WIDEST
    )
    swiglu: bool = flag(False, "Gated MLP with SiLU.", TENSORS)
    geglu: bool = flag(False, "Gated MLP with the tanh form of GELU.", TENSORS)
    quick_geglu: bool = flag(False, "Gated MLP with x sigmoid(1.702 x).", TENSORS)
    glu_linear_offset: float = flag(
        0.0, "Added to what a gated MLP's gate multiplies.", GLU, least=-LARGEST_FACTOR, most=LARGEST_FACTOR
    )
    activation_func_clamp_value: float | None = flag(
        None,
        "Clamp an MLP's gate from above, and what it multiplies on both sides.",
        GLU,
        above=0,
        most=LARGEST_FACTOR,
    )
    squared_relu: bool = flag(False, "Squared ReLU in the MLP.", ACTIVATION)
    xielu: bool = flag(False, "xIELU in the MLP, with two trained factors in each layer.", TENSORS)
    no_bias_gelu_fusion: bool = flag(False, "Exact (erf) GELU in place of the tanh form.", ACTIVATION)
    openai_gelu: bool = flag(False, "The tanh form of GELU, even without biases.", ACTIVATION)

    @property
    def mlp_width(self) -> int:
        default = int(8 * self.hidden_size / 3 / 64) * 64 if self.swiglu else 4 * self.hidden_size
        return self.ffn_hidden_size or default

    @property
    def gated(self) -> bool:
        return self.activation in GATED

    @property
    def activation(self) -> Activation:
        if self.swiglu:
            return "swiglu"
        if self.geglu or self.quick_geglu:
            return "geglu" if self.geglu else "quick_geglu"
        if self.squared_relu:
            return "squared_relu"
        if self.xielu:
            return "xielu"
        return "gelu_tanh" if self.openai_gelu or (self.bias and not self.no_bias_gelu_fusion) else "gelu_erf"

    def problems(self) -> list[str]:
        found = super().problems()
        if self.mlp_width == 0:
            found.append(
                f"--swiglu at --hidden-size {self.hidden_size} rounds the MLP's width to 0; give --ffn-hidden-size."
            )
        if len(chosen := [option(name) for name in ACTIVATIONS if getattr(self, name)]) > 1:
            found.append(f"{' and '.join(chosen)} each choose the MLP's activation; keep one.")
        return found
