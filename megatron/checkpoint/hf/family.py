"""The record that describes a family of Hugging Face models, for both directions."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from megatron.checkpoint.pieces import Stored
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig
from megatron.errors import UserError

Settings = dict[str, Any]


class Unsupported(UserError):
    """The text is the setting that we cannot compute. `way` is a sentence on what to do about it."""

    def __init__(self, setting: str, way: str = "") -> None:
        super().__init__(setting)
        self.way = way


@dataclass(frozen=True)
class Family:
    architecture: str
    names: dict[str, str]  # patterns of logical names and theirs: both whole, or both without ".weight" or ".bias"
    keys: dict[str, str]  # keys of config.json that are a flag under another name
    defaults: Settings  # those of `transformers`, for keys that a config leaves out
    accepted: dict[str, tuple[Any, ...]]  # keys of which we compute only these values; the first is the default
    readers: tuple[Callable[[Settings], Settings], ...]  # give the flags that `keys` cannot
    writers: tuple[Callable[[ModelConfig, MoEConfig], Settings], ...]  # and the keys
    reads: tuple[str, ...]  # the keys that `readers` use
    nullable: tuple[str, ...] = ()  # those of `keys` that `transformers` takes as null
    aliases: dict[str, str] = field(default_factory=dict)  # other names for a key, which win over it
    harmless: Settings = field(default_factory=dict)  # keys that change nothing at this value, or at any (...)
    rejects: tuple[Callable[[ModelConfig], str | None], ...] = ()  # why `transformers` would not open such a model
    zeros: tuple[Callable[[Settings], dict[str, tuple[int, ...]]], ...] = ()  # their tensors that our model lacks
    tokenizer_class: str | None = None  # what `AutoTokenizer` builds for this family, whatever the folder names
    flags: Settings = field(default_factory=dict)  # of every model in the family
    transposed: str = "(?!)"  # a pattern for their matrices that are [in, out]
    stacked: str = "(?!)"  # for their tensors with a leading dim of experts
    alternating: str = "(?!)"  # for those in which the rows of our parts alternate
    one_row: str = "(?!)"  # for their matrices of one row, which are vectors here
    untrained: str = "(?!)"  # for their tensors that change no logit, and that an export puts back unchanged
    # Patterns for their tensors that are this many groups of rows, each with its share of every one of our parts.
    grouped: dict[str, Callable[[ModelConfig], int]] = field(default_factory=dict)
    # Patterns for their tensors that join our parts in another order than the model's, with the parts' stems.
    orders: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # These take the files' tensors, and return them as `names` expects them.
    mends: tuple[Callable[[dict[str, Stored], ModelConfig], dict[str, Stored]], ...] = ()
    constants: tuple[Callable[[Settings], dict[str, float]], ...] = ()  # their scalar tensors, which are fixed here
    optional: dict[str, str] = field(default_factory=dict)  # keys that count only if a tensor's name ends like this
    folded: tuple[str, ...] = ("apply_layernorm_1p",)  # flags that an export works into the tensors

    def variant(self, architecture: str, without: tuple[str, ...] = (), **more: Any) -> "Family":
        """Another family, whose tables are these with `more` entries. It lacks the keys `without`."""
        for name, new in more.items():
            if isinstance(new, dict | tuple):
                more[name] = getattr(self, name) | new if isinstance(new, dict) else getattr(self, name) + new
        for table in ("keys", "accepted"):
            more[table] = {
                key: value for key, value in more.get(table, getattr(self, table)).items() if key not in without
            }
        return replace(self, architecture=architecture, **more)


def uneven_heads(model: ModelConfig) -> str | None:
    uneven = model.hidden_size % model.num_attention_heads
    return "needs a --hidden-size that is a multiple of --num-attention-heads" if uneven else None
