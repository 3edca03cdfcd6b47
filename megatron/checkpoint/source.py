"""An opened checkpoint, whatever wrote it."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from megatron.checkpoint.checks import check_flags, require
from megatron.checkpoint.files import PIECE_BYTES, bytes_of, checksum, reading
from megatron.checkpoint.pieces import Stored, fill, join, row_blocks
from megatron.config.data import TokenizerConfig
from megatron.config.model import ModelConfig
from megatron.config.model.lora import LoraConfig
from megatron.config.moe import MoEConfig
from megatron.errors import UserError
from megatron.parallel.shards import Shard
from megatron.spec.adapters import factor_names, is_factor
from megatron.spec.model import ModelSpec, describe_adapted

Tensors = dict[str, dict[str, Stored]]  # by kind ("weight", "exp_avg", ...), then by logical name
Section = TypeVar("Section")
LACKING_LOSS = "lacking_balancing_loss"  # among the flags: describes one of Megatron's that we cannot train with


class Base(NamedTuple):
    """The model that a checkpoint's adapters were trained on."""

    name: str  # on the hub, or else its path
    path: str
    checksum: str | None = None


@dataclass(kw_only=True)
class Source:
    """A checkpoint in any format.

    Opening reads only the description. Tensors are listed on first use, and read by `load`.

    The kind "master" is there only when the weights are stored rounded, beside the optimizer's exact copies.
    """

    path: Path
    format: Literal["native", "megatron", "hf"]
    flags: dict[str, Any]  # of the run that wrote it, by our field names
    index: Callable[[], Tensors]
    check_files: Callable[[], None] = lambda: None  # looks at those that `index` leaves until they are read
    carried: Callable[[], dict[str, bytes]] = dict  # makes files that only an export needs, by name
    fingerprint: str | None = None  # a checksum that covers all tensors, if the format has one
    progress: dict[str, Any] | None = None  # None when there is nothing to resume, only weights
    counters: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] | None = None
    run_id: str | None = None
    tokenizer_name: str | None = None  # the --tokenizer-model that the run was given, where `flags` name a copy
    notices: list[str] = field(default_factory=list)  # for whoever opens it to print
    base: Base | None = None  # where its frozen weights come from, if it holds only adapters
    open_base: "Callable[[], Source] | None" = None

    @cached_property
    def tensors(self) -> Tensors:
        with reading(self.path):
            tensors = self.index()
            require("weight" in tensors, "the list of weights", "missing")
            return tensors

    @cached_property
    def model(self) -> ModelConfig:
        model = self.section(ModelConfig, bounded=self.format != "hf")  # which has wider limits of its own
        with reading(self.path):
            require(bool(model.padded_vocab_size), "--padded-vocab-size", model.padded_vocab_size)
        return model

    @cached_property
    def moe(self) -> MoEConfig:
        moe = self.section(MoEConfig, bounded=True)
        with reading(self.path):
            every = moe.moe_layer_freq
            fits = every > 0 if isinstance(every, int) else len(every) >= self.model.num_layers
            require(fits or not moe.num_experts, "--moe-layer-freq", every)
        return moe

    @cached_property
    def lora(self) -> LoraConfig:
        return self.section(LoraConfig, bounded=True)

    @property
    def spec(self) -> ModelSpec:
        return describe_adapted(self.model, self.moe, self.lora)

    @property
    def tokenizer(self) -> TokenizerConfig:
        return self.section(TokenizerConfig)

    @property
    def own_block(self) -> str | None:
        """The name of the user's block that it was trained with."""
        return self.flags.get("own_block")

    def as_stock(self, allowed: bool) -> "Source":
        """Returns this source for a tool that knows only the stock block, without adapters.

        `allowed` is its --allow-recipe-change.
        """
        if self.lora.lora_rank:
            return self.merged().as_stock(allowed)
        if self.own_block is None:
            return self
        if not allowed:
            raise UserError(
                f"{self.path} was trained with the block {self.own_block}, and this would take it for the stock "
                "model. If that block's output in evaluation is the stock block's, pass --allow-recipe-change."
            )
        weights = self.spec.weights
        left = f", without {listing(own)}" if (own := self.tensors["weight"].keys() - weights.keys()) else ""
        tensors = {kind: {n: named[n] for n in named if n in weights} for kind, named in self.tensors.items()}
        notices = [*self.notices, f"warning: taking the block {self.own_block} for the stock block{left}"]
        return replace(self, flags=self.flags | {"own_block": None}, index=lambda: tensors, notices=notices)

    def merged(self) -> "Source":
        """Returns the same model without adapters: each one's product is added to its matrix as that is read."""
        if not self.lora.lora_rank:
            return self

        def total(dtype: torch.dtype, *parts: Stored) -> Tensor:
            weight, a, b = (part.read().to(dtype) for part in parts)
            return weight.addmm_(b, a, alpha=self.lora.scale)

        def index() -> Tensors:
            self.check_shapes()
            self.check_base()
            held = self.tensors["weight"]
            weights = {name: stored for name, stored in held.items() if not is_factor(name)}
            for name, stored in weights.items():
                if factors := [held[each] for each in factor_names(name) if each in held]:
                    dtype = torch.promote_types(factors[0].dtype, torch.float32)
                    weights[name] = Stored.whole(stored.shape, dtype, partial(total, dtype, stored, *factors))
            return {"weight": weights}

        flags = self.flags | asdict(LoraConfig())
        return replace(self, flags=flags, index=index, base=None, open_base=None, progress=None, counters={}, data=None)

    def check_base(self) -> str | None:
        """Reads all of the base's weights, and returns their checksum. Refuses any but those that it was trained on."""
        if self.base is None or self.open_base is None:
            return None
        base = self.open_base()
        sums = [(name, checksum(bytes_of(each.read()))) for name, each in sorted(base.tensors["weight"].items())]
        found = checksum(repr(sums).encode())
        if self.base.checksum not in (None, found):
            raise UserError(
                f"The adapters in {self.path} were trained on other weights than {base.path} holds: the checksum "
                f"differs. Name the unchanged {self.base.name} with --lora-base."
            )
        return found

    def refusing_non_finite(self, dtype: torch.dtype | None = None) -> "Source":
        """Returns this checkpoint with a check on each read: every value is finite, also once it is cast to `dtype`."""

        def check(what: str, values: Tensor) -> Tensor:
            if values.numel() and values.is_floating_point():
                extremes = torch.stack(values.aminmax())
                if not extremes.isfinite().all():
                    raise UserError(f"{what} in {self.path} holds a NaN or an infinity. Take another checkpoint.")
                if dtype and not extremes.to(dtype).isfinite().all():
                    raise UserError(
                        f"{what} in {self.path} reaches {extremes.abs().max():g}, which {dtype} cannot hold. "
                        "Choose --dtype bf16 or fp32."
                    )
            return values

        def checked(kind: str, name: str, stored: Stored) -> Stored:
            step = partial(check, name if kind == "weight" else f"The optimizer's {kind} of {name}")
            return replace(stored, pieces=[piece.then(piece.start, piece.size, step) for piece in stored.pieces])

        def index() -> Tensors:
            return {
                kind: {name: checked(kind, name, each) for name, each in named.items()}
                for kind, named in self.tensors.items()
            }

        return replace(self, index=index)

    def section(self, kind: type[Section], bounded: bool = False, **defaults: Any) -> Section:
        """A part of the configuration from the stored flags. Absent ones have their defaults."""
        names = [each.name for each in fields(kind)]  # type: ignore[arg-type]
        with reading(self.path):
            check_flags(kind, self.flags, bounded)
            return kind(**defaults | {name: self.flags[name] for name in names if name in self.flags})

    def check_shapes(self) -> None:
        """Refuses unless the weights are exactly those that the flags describe. No flag describes a user's block."""
        if self.own_block is not None:
            return
        shapes = {name: weight.shape for name, weight in self.spec.weights.items()}
        stored = {name: tensor.shape for name, tensor in self.tensors["weight"].items()}
        for name in sorted(stored.keys() | shapes.keys()):
            if stored.get(name) != shapes.get(name):
                there, here = (list(side[name]) if name in side else "absent" for side in (stored, shapes))
                raise UserError(f"{name} is {there} in {self.path}, but {here} in the model that its flags describe.")

    def load(self, state: Mapping[str, list[Shard]], exact: bool = False, new_tokens: range | None = None) -> None:
        """Fills this rank's shards. `exact` prefers master copies.

        With `new_tokens` the vocabulary may grow, and those ids start anew even where they have a padding row.
        """
        wanted = []
        for kind, shards in state.items():
            tensors = self.tensors[kind] | (self.tensors.get("master", {}) if exact and kind == "weight" else {})
            for shard in shards:
                stored = tensors.get(shard.name)
                if stored and new_tokens is not None and self._has_token_rows(shard.name):
                    stored = _extended(stored, shard.shape[0], kind, new_tokens)
                if stored is None or stored.shape != shard.shape:
                    raise UserError(f"{self.path} has no {kind} of shape {list(shard.shape)} for {shard.name}.")
                wanted.append((stored, shard))
        fill(wanted)

    def _has_token_rows(self, name: str) -> bool:
        return name in self.spec.weights and self.spec.weights[name].vocabulary  # a user's block adds other names


def listing(names: Iterable[str]) -> str:
    """Weights' names, with one entry for all layers."""
    return ", ".join(sorted({re.sub(r"^(\w+)\.\d+\.", r"\1.*.", name) for name in names}))


def with_tuples(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Flags as the parser gives them, from JSON or a pickle."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in flags.items()}


def _extended(stored: Stored, rows: int, kind: str, new_tokens: range) -> Stored:
    """New tokens start at the mean of the old tokens' rows, so no new logit is above the largest old one.

    Random rows would give logits near 0, which in GPT-2 is about 100 above every real token's. A padding row has
    been trained never to be chosen, so it is no better a start. Added padding rows start at the mean too.
    """
    old, saved = stored.rows(0, new_tokens.start), stored.shape[0]

    @cache
    def mean() -> Tensor:
        total = torch.zeros(stored.shape[1:], dtype=torch.float64)
        for (first, *_), (count, *_) in row_blocks(old.shape, old.dtype, 16 * PIECE_BYTES):
            total += old.rows(first, count).read().sum(0, dtype=torch.float64)
        return total / old.shape[0]

    def fresh(count: int) -> Stored:
        shape = (count, *stored.shape[1:])
        if kind != "weight":
            return Stored.zeros(shape, stored.dtype)
        return Stored.whole(shape, torch.float64, lambda: mean().expand(shape))

    padding = range(max(new_tokens.start, new_tokens.stop), saved)
    kept = [old, fresh(len(new_tokens)), stored.rows(padding.start, len(padding))]
    return join([*kept, fresh(rows - sum(part.shape[0] for part in kept))])
