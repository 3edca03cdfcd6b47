"""The flags that every model has, whatever its sublayers are: sizes, norms, biases and initial values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from megatron.config.effects import LOGITS, NOTHING, ORDER, TENSORS, Effect
from megatron.config.flag import flag, option
from megatron.config.model.patterns import MOST_LAYERS

WIDEST = 2**20
LONGEST = 2**26
LARGEST_FACTOR = 65504  # fp16's largest number

Idle = tuple[object, str, Sequence[str]]  # whether some fields have nothing to act on, the reason, and their names

# Flags whose value alone does not say what they do. `m` has the fields and properties of the model and of its experts.
POSITIONS = Effect("tensors", lambda m: m.position_embedding_type == "learned_absolute" and m.max_position_embeddings)
PREDICTIONS = replace(TENSORS, meaning=lambda m: m.mtp_num_layers or False)


@dataclass(frozen=True, kw_only=True)
class BaseFlags:
    num_layers: int = flag(
        help="Transformer layers.", affects=TENSORS, aliases=("--encoder-num-layers",), least=1, most=MOST_LAYERS
    )
    hidden_size: int = flag(help="Width of the residual stream.", affects=TENSORS, least=1, most=WIDEST)
    seq_length: int = flag(
        help="Tokens in a training sample.", affects=ORDER, aliases=("--encoder-seq-length",), least=1, most=LONGEST
    )
    max_position_embeddings: int = flag(
        help="Longest sequence that the model takes.", affects=POSITIONS, least=1, most=LONGEST
    )
    disable_bias_linear: bool = flag(False, "No biases in linear layers.", TENSORS)
    untie_embeddings_and_output_weights: bool = flag(False, "Give the output layer its own weights.", TENSORS)
    normalization: Literal["LayerNorm", "RMSNorm"] = flag("LayerNorm", "Kind of norm.", TENSORS)
    norm_placement: Literal["pre", "post", "both"] = flag(
        "pre",
        "A norm before attention and the MLP, after each and ahead of its residual sum, or both.",
        TENSORS,
    )
    norm_epsilon: float = flag(
        1e-5, "Epsilon inside the norm's root.", LOGITS, aliases=("--layernorm-epsilon",), above=0
    )
    apply_layernorm_1p: bool = flag(False, "Store each norm's gain minus 1.", TENSORS)
    apply_residual_connection_post_layernorm: bool = flag(False, "Take each residual from the norm's output.", LOGITS)
    embedding_multiplier: float = flag(1.0, "Multiply word embeddings by this.", LOGITS, above=0, most=LARGEST_FACTOR)
    residual_multiplier: float = flag(
        1.0, "Multiply each residual branch by this.", LOGITS, above=0, most=LARGEST_FACTOR
    )
    logits_multiplier: float = flag(1.0, "Multiply the logits by this.", LOGITS, above=0, most=LARGEST_FACTOR)
    mtp_num_layers: int | None = flag(
        None,
        "Multi-token prediction: more layers, each trained to predict one token further.",
        PREDICTIONS,
        least=0,
        most=100,
    )
    mtp_loss_scaling_factor: float = flag(
        0.1, "Weight of the mean of their losses.", NOTHING, least=0, most=LARGEST_FACTOR
    )
    hidden_dropout: float = flag(0.1, "Dropout on embeddings and on each residual branch.", NOTHING, least=0, below=1)
    init_method_std: float = flag(0.02, "Standard deviation of initial weights.", NOTHING, above=0)
    embedding_init_method_std: float | None = flag(
        None, "The same for embeddings. Default: --init-method-std.", NOTHING, above=0
    )
    make_vocab_size_divisible_by: int = flag(
        128, "Round the tokenizer's size up to a multiple of this.", NOTHING, least=1, most=WIDEST
    )
    padded_vocab_size: int | None = flag(
        None, "Rows of the embedding. Default: the checkpoint's or tokenizer's.", TENSORS, least=1, most=2**26
    )

    @property
    def vocab_size(self) -> int:
        assert self.padded_vocab_size is not None, "the tokenizer or the checkpoint sets it before a model is built"
        return self.padded_vocab_size

    @property
    def bias(self) -> bool:
        return not self.disable_bias_linear

    @property
    def tied(self) -> bool:
        return not self.untie_embeddings_and_output_weights

    @property
    def embeds_at_both_ends(self) -> bool:
        """Says whether a pipeline's last stage holds the embedding too."""
        return self.tied or bool(self.mtp_num_layers)

    def idle(self) -> list[Idle]:
        """Returns the cases in which flags have nothing to act on. Start-up lists those that were given."""
        return [(not self.mtp_num_layers, "no --mtp-num-layers", ["mtp_loss_scaling_factor"])]

    def problems(self) -> list[str]:
        found = []
        if self.seq_length > self.max_position_embeddings:
            found.append(
                f"--seq-length {self.seq_length} is above --max-position-embeddings {self.max_position_embeddings}; "
                "raise the second."
            )
        if self.norm_placement == "post" and self.apply_residual_connection_post_layernorm:
            found.append(
                "--apply-residual-connection-post-layernorm reads the norm before each branch, which "
                "--norm-placement post leaves out; a model has one or the other."
            )
        return found

    def _list_problems(self, name: str) -> list[str]:
        """Checks that a flag which lists the layers has an entry for each."""
        if isinstance(pattern := getattr(self, name), tuple) and len(pattern) != self.num_layers:
            return [f"{option(name)} lists {len(pattern)} layers, but --num-layers is {self.num_layers}."]
        return []
