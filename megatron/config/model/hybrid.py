"""The flags of hybrid models: which layers mix tokens by something other than attention, and the sizes of those."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from megatron.config.effects import LOGITS, TENSORS
from megatron.config.flag import flag, option
from megatron.config.model.base import WIDEST, Idle
from megatron.config.model.latent import LatentFlags
from megatron.config.model.patterns import MOST_LAYERS, parse_layer_pattern

# The kinds of sublayer, by their symbols in a pattern.
RECURRENT = {"G": "delta_net", "M": "mamba", "C": "short_conv"}
MIXERS = {**RECURRENT, "*": "attention", "+": "latent"}
KINDS = {**MIXERS, "-": "mlp", "E": "experts"}
LAYER_CHOICES = ("hybrid_layer_pattern", "layer_mixers", "experimental_attention_variant")  # a model has one at most
MOST_HEADS = 2**14
MOST_TAPS = 16
MAMBA_EPSILON = 1e-5  # Megatron's, whatever --norm-epsilon is

LAYERS = replace(TENSORS, meaning=lambda m: m.pattern)
PREDICTION_LAYERS = replace(TENSORS, when=lambda m: m.mtp_num_layers and m.hybrid_layer_pattern)
PRE_NORM = replace(TENSORS, when=lambda m: m.recurs and m.norm_placement != "pre")
DELTA_NET = replace(TENSORS, when=lambda m: "G" in m.symbols)
DELTA_NET_RATE = replace(DELTA_NET, on="logits")
MAMBA = replace(TENSORS, when=lambda m: "M" in m.symbols)
MAMBA_HEADS = replace(MAMBA, meaning=lambda m: m.mamba_heads)
SHORT_CONV = replace(TENSORS, when=lambda m: "C" in m.symbols)
GATED_NORM = replace(
    LOGITS,
    meaning=lambda m: tuple(m.gated_epsilon(symbol) for symbol in "GM" if symbol in m.symbols),
    when=lambda m: m.symbols & {"G", "M"},
)


def _symbols(text: str, allowed: dict[str, str], marks: str = "") -> str:
    text = text.strip().strip("'\"").upper()
    if not 0 < len(text) <= 2 * MOST_LAYERS or set(text) - {*allowed, *marks}:
        raise ValueError("write one symbol a layer: " + ", ".join(f"{key} for {kind}" for key, kind in allowed.items()))
    return text


def parse_mixers(text: str) -> str:
    return _symbols(text, MIXERS)


def parse_sublayers(text: str) -> str:
    """Reads Megatron's pattern, in which `|` ends a pipeline stage and `/` starts a depth of multi-token prediction."""
    trunk, *depths = (text := _symbols(text, KINDS, "|/")).split("/")
    if not 0 < len(trunk.replace("|", "")) <= MOST_LAYERS:
        raise ValueError(f"it needs 1 to {MOST_LAYERS:,} layers before any /")
    if len(set(map(parse_depth, depths))) > 1:
        raise ValueError("the same symbols must follow each /")
    return text


def parse_depth(text: str) -> str:
    text = _symbols(text, KINDS)
    if [symbol in MIXERS for symbol in text] not in ([True], [False], [True, False]):
        raise ValueError("a depth of multi-token prediction is one sublayer, or one that mixes tokens and then - or E")
    return text


def take_pattern_apart(values: dict[str, Any]) -> dict[str, Any]:
    """Leaves only layers in the given --hybrid-layer-pattern, and returns the other flags' values that it implies."""
    if not values.get("hybrid_layer_pattern"):
        return {}
    trunk, *depths = values["hybrid_layer_pattern"].split("/")
    values["hybrid_layer_pattern"] = layers = trunk.replace("|", "")
    implied: dict[str, Any] = {"num_layers": len(layers)}
    if depths:
        implied |= {"mtp_num_layers": len(depths), "mtp_hybrid_override_pattern": depths[0]}
    if "|" in trunk and values.get("pipeline_model_parallel_size", 1) > 1:
        stages = "|".join("t" * len(stage) for stage in trunk.split("|"))
        predictions = "m" * (len(depths) or values.get("mtp_num_layers", 0))
        implied["pipeline_model_parallel_layout"] = f"E{stages}{predictions}L"
    return implied


@dataclass(frozen=True, kw_only=True)
class HybridFlags(LatentFlags):
    hybrid_layer_pattern: str | None = flag(
        None,
        "Layers of one sublayer each: the symbols of --layer-mixers, - for an MLP and E for experts. | ends a pipeline "
        "stage, and / starts a depth of multi-token prediction. It implies --num-layers.",
        LAYERS,
        aliases=("--hybrid-override-pattern",),
        parse=parse_sublayers,
        never_empty=True,
    )
    mtp_hybrid_override_pattern: str | None = flag(
        None, "What follows each / of that pattern. Default: its last layer.", PREDICTION_LAYERS, parse=parse_depth
    )
    layer_mixers: str | None = flag(
        None,
        "What stands before each layer's MLP: * attention, + latent attention, G Gated DeltaNet, M Mamba-2, "
        "C a short convolution.",
        LAYERS,
        parse=parse_mixers,
        never_empty=True,
    )
    experimental_attention_variant: Literal["gdn", "gated_delta_net"] | None = flag(
        None, "Gated DeltaNet in the layers that --linear-attention-freq names.", LAYERS
    )
    linear_attention_freq: int | tuple[int, ...] | None = flag(
        None, "N: every Nth layer from 1 keeps attention. Or a list, where 0 does.", LAYERS, parse=parse_layer_pattern
    )
    recurrent_pre_norm: bool = flag(
        False, "Layers without attention have --norm-placement pre, whatever the others have.", PRE_NORM
    )
    gated_norm_epsilon: float | None = flag(
        None, "Of the norm inside Gated DeltaNet (default: --norm-epsilon) or Mamba (1e-5).", GATED_NORM, above=0
    )
    linear_num_key_heads: int = flag(16, "Gated DeltaNet's query and key heads.", DELTA_NET, least=1, most=MOST_HEADS)
    linear_num_value_heads: int = flag(32, "Its value heads.", DELTA_NET, least=1, most=MOST_HEADS)
    linear_key_head_dim: int = flag(128, "Width of its queries and keys.", DELTA_NET, least=1, most=WIDEST)
    linear_value_head_dim: int = flag(128, "Width of its values.", DELTA_NET, least=1, most=WIDEST)
    linear_conv_kernel_dim: int = flag(4, "Tokens that its convolution reads.", DELTA_NET, least=2, most=MOST_TAPS)
    linear_allow_neg_eigval: bool = flag(False, "Its rate of writing goes up to 2, not 1.", DELTA_NET_RATE)
    mamba_num_heads: int | None = flag(
        None, "Mamba's heads. Default: 2 x hidden / their width.", MAMBA_HEADS, least=1, most=MOST_HEADS
    )
    mamba_head_dim: int = flag(64, "Width of a Mamba head.", MAMBA, least=1, most=WIDEST)
    mamba_state_dim: int = flag(128, "Numbers of state for each of its channels.", MAMBA, least=1, most=WIDEST)
    mamba_num_groups: int = flag(8, "Groups of heads that share B, C and a norm.", MAMBA, least=1, most=MOST_HEADS)
    mamba_conv_kernel_dim: int = flag(4, "Tokens that Mamba's convolution reads.", MAMBA, least=2, most=MOST_TAPS)
    short_conv_kernel_dim: int = flag(3, "Tokens that a short convolution reads.", SHORT_CONV, least=2, most=MOST_TAPS)

    @cached_property
    def mixers(self) -> str | None:
        """The symbol of what stands before each layer's MLP, or None if the flags name nothing but attention."""
        symbols, every = self.layer_mixers, self.linear_attention_freq
        if self.experimental_attention_variant and every and not symbols:
            linear = every if isinstance(every, tuple) else [(layer + 1) % every for layer in range(self.num_layers)]
            symbols = "".join("G" if each else self._attention_symbol for each in linear)
        return symbols if symbols and RECURRENT.keys() & set(symbols) else None

    @property
    def pattern(self) -> str | None:
        """The layers in words that are equal for equal models, or None for the usual ones."""
        return self.hybrid_layer_pattern or (self.mixers and f"{self.mixers} with MLPs")

    @cached_property
    def symbols(self) -> frozenset[str]:
        """The symbols that a pattern uses."""
        if self.hybrid_layer_pattern and self.mtp_num_layers:
            return frozenset(self.hybrid_layer_pattern + (self.mtp_hybrid_override_pattern or ""))
        return frozenset(self.hybrid_layer_pattern or self.mixers or "")

    @property
    def recurs(self) -> bool:
        return not self.symbols.isdisjoint(RECURRENT)

    @property
    def branch_count(self) -> int:
        return self.num_layers if self.hybrid_layer_pattern else 2 * self.num_layers

    @property
    def mamba_heads(self) -> int:
        return self.mamba_num_heads or 2 * self.hidden_size // self.mamba_head_dim

    @property
    def _attention_symbol(self) -> str:
        return next(symbol for symbol, kind in MIXERS.items() if kind == self.attention_kind)

    def gated_epsilon(self, symbol: str) -> float:
        return self.gated_norm_epsilon or (MAMBA_EPSILON if symbol == "M" else self.norm_epsilon)

    def kinds_of(self, layer: int, has_experts: bool) -> tuple[str, ...]:
        """Returns the kind of each of a layer's sublayers, by the name of its module in megatron/spec/.

        Depths of multi-token prediction are like the last layer, unless a pattern describes them.
        """
        if pattern := self.hybrid_layer_pattern:
            symbols = pattern[layer] if layer < len(pattern) else self.mtp_hybrid_override_pattern or pattern[-1]
            return tuple(KINDS[symbol] for symbol in symbols)
        mixer = KINDS[self.mixers[min(layer, len(self.mixers) - 1)]] if self.mixers else self.attention_kind
        return mixer, "experts" if has_experts else "mlp"

    def norm_placement_of(self, kinds: tuple[str, ...]) -> str:
        """Returns where a layer of these sublayers has its norms."""
        return "pre" if self.recurrent_pre_norm and kinds[0] in RECURRENT.values() else self.norm_placement

    def grouped_heads(self) -> dict[str, tuple[int, int]]:
        found = super().grouped_heads()
        if "G" in self.symbols:
            found["--linear-num-value-heads"] = self.linear_num_value_heads, self.linear_num_key_heads
        if "M" in self.symbols:
            found["--mamba-num-heads"] = self.mamba_heads, self.mamba_num_groups
        return found

    def idle(self) -> list[Idle]:
        def named(start: str) -> list[str]:
            return [name for name in self.__dataclass_fields__ if name.startswith(start)]

        delta_net = [name for name in named("linear_") if name != "linear_attention_freq"]
        return [
            *super().idle(),
            (not self.experimental_attention_variant, "no --experimental-attention-variant", ["linear_attention_freq"]),
            ("G" not in self.symbols, "no Gated DeltaNet", delta_net),
            ("M" not in self.symbols, "no Mamba", named("mamba_")),
            ("C" not in self.symbols, "no short convolution", named("short_conv_")),
            (not self.symbols & {"G", "M"}, "no Gated DeltaNet or Mamba", ["gated_norm_epsilon"]),
            (not PRE_NORM.when(self), "it changes no layer", ["recurrent_pre_norm"]),
            (not PREDICTION_LAYERS.when(self), "no pattern with predictions", ["mtp_hybrid_override_pattern"]),
            (self.hybrid_layer_pattern, "the pattern places the experts", ["moe_layer_freq"]),
        ]

    def problems(self) -> list[str]:
        found = super().problems() + self._pattern_problems()
        if "G" in self.symbols and self.linear_num_value_heads % self.linear_num_key_heads:
            found.append(
                f"--linear-num-key-heads {self.linear_num_key_heads} must divide --linear-num-value-heads "
                f"{self.linear_num_value_heads}; change one."
            )
        if "G" in self.symbols and self.normalization != "RMSNorm":
            found.append("Gated DeltaNet has an RMSNorm inside; give --normalization RMSNorm.")
        if "M" in self.symbols and not self.mamba_num_heads and 2 * self.hidden_size % self.mamba_head_dim:
            found.append(f"--mamba-head-dim {self.mamba_head_dim} does not divide 2 x hidden; give --mamba-num-heads.")
        elif "M" in self.symbols and self.mamba_heads % self.mamba_num_groups:
            found.append(
                f"--mamba-num-groups {self.mamba_num_groups} must divide Mamba's {self.mamba_heads} heads; change one."
            )
        return found

    def _pattern_problems(self) -> list[str]:
        if len(given := [name for name in LAYER_CHOICES if getattr(self, name)]) > 1:
            return [f"{' and '.join(map(option, given))} each choose the layers; keep one."]
        if self.experimental_attention_variant:
            if not self.linear_attention_freq:
                return ["--experimental-attention-variant needs --linear-attention-freq; 4 is usual."]
            return self._list_problems("linear_attention_freq")
        if not given:
            return []
        name, pattern = option(given[0]), getattr(self, given[0])
        if not KINDS.keys() >= set(pattern):  # as in a damaged checkpoint
            return [f"{name} holds more than layers."]
        if len(pattern) != self.num_layers:
            return [f"{name} lists {len(pattern)} layers, but --num-layers is {self.num_layers}."]
        if ({*pattern, *self.symbols} & {"*", "+"}) - {self._attention_symbol}:
            return [f"In {name}, write + for attention if --multi-latent-attention is given, and else *."]
        return []
