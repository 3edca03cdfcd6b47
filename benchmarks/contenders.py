"""What benchmarks/overlap.py times: one way to run a step, on one link."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.peers import PEERS, PEERS_PYTHON, Shape
from benchmarks.report import BASELINE
from megatron.config import Config
from megatron.config.layout import Layout
from megatron.engine.trials import Setting
from megatron.errors import UserError

SYNTAX = re.compile(
    r"(?P<label>(?P<kind>[\w-]+)(:(?P<count>[1-9]\d*))?(?P<pairs>\+pairs)?)(@(?P<link>\S+))?(\s+(?P<flags>.+))?"
)


@dataclass(frozen=True)
class Contender:
    kind: str  # a split's dimension, or a peer
    count: int
    link: str  # off, inf, or a multiple of the reference rate
    flags: tuple[str, ...] = ()  # trainer flags of its own, and so an engine of its own
    paired: bool = False

    @property
    def peer(self) -> bool:
        return self.kind in PEERS

    @property
    def label(self) -> str:
        split = f"{self.kind}:{self.count}" if self.count > 2 else self.kind
        return " ".join([f"{split}+pairs" if self.paired else split, *self.flags])

    @property
    def name(self) -> str:
        return BASELINE if self == Contender("none", 1, "off") else f"{self.label}@{self.link}"

    @property
    def setting(self) -> Setting:
        dim: Any = self.kind
        return Setting(dim, self.count, muted=self.link == "off", paired=self.paired)


def read_link(text: str) -> str:
    """One spelling for each link."""
    if text == "off":
        return text
    try:
        if float(text) > 0:
            return f"{float(text):g}"
    except ValueError:
        pass
    raise UserError(f"{text} is not a link: give a multiple of the reference rate such as 1 or 0.5, or inf, or off.")


def is_limited(link: str) -> bool:
    return link != "off" and math.isfinite(float(link))


def read_contenders(words: Sequence[str], links: Sequence[str]) -> list[Contender]:
    """The baseline, then each contender once."""
    found = [Contender("none", 1, "off")]
    for word in words:
        match = SYNTAX.fullmatch(word)
        if not match or match["kind"] not in ("none", "batch", "seq", *PEERS):
            raise UserError(f"{word!r} is not a contender; they are none, batch[:N], seq[:N], {', '.join(PEERS)}.")
        kind, flags = match["kind"], tuple(shlex.split(match["flags"] or ""))
        if match["count"] and (kind not in ("batch", "seq") or match["count"] == "1"):
            raise UserError(f"{word}: only batch and seq take a number of slices, of 2 or more.")
        for link in map(read_link, [match["link"]] if match["link"] else links):
            if kind in PEERS and (flags or match["pairs"] or link == "off"):
                raise UserError(f"{word}: a peer takes no flags or pairs, and its communication cannot be turned off.")
            count = 1 if kind == "none" else int(match["count"] or 2)
            found.append(Contender(kind, count, link, flags, paired=bool(match["pairs"])))
    return list(dict.fromkeys(found))


def check(contender: Contender, config: Config) -> None:
    """Refuses a contender that would not be doing this job's work."""
    model, layout, rows = config.model, Layout.of(config, config.world_size), config.run.micro_batch_size
    if contender.kind == "batch" and contender.count > rows:
        raise UserError(f"{contender.label} needs a --micro-batch-size of {contender.count} or more; use seq.")
    if not contender.peer:
        return
    same_model = (
        (model.activation, model.normalization, model.position_embedding_type)
        == ("gelu_erf", "LayerNorm", "learned_absolute")
        and (model.bias and model.tied and model.kv_heads * model.head_width == model.hidden_size)
        and not (
            model.hidden_dropout or model.attention_dropout or model.window or model.qk_layernorm or model.clip_qkv
        )
        and (config.optimizer.optimizer == "adam" and not config.compute.compile and not config.compute.fp8_format)
        and not (config.moe.num_experts or config.compute.bf16 or config.compute.fp16 or config.compute.fp64)
    )
    sharded = contender.kind == "fsdp2"
    axis = layout.dp if sharded else layout.tp
    needs = {
        "the benchmark's own model, in fp32; only its sizes may change": same_model,
        f"every rank in one {'data' if sharded else 'tensor'}-parallel group": axis == config.world_size,
        "sizes that divide by the ranks": sharded
        or not any(size % axis for size in (model.num_attention_heads, model.mlp_width, model.vocab_size)),
        "a --micro-batch-size of 2 or more": rows > 1 or not contender.kind.startswith("deepspeed"),
        "its environment: run benchmarks/peers/install.sh": not PEERS[contender.kind][2] or PEERS_PYTHON.exists(),
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise UserError(f"{contender.kind} needs {'; and '.join(unmet)}.")


def shape_of(config: Config, micro_batches: int) -> Shape:
    model = config.model
    return Shape(
        layers=model.num_layers,
        hidden=model.hidden_size,
        heads=model.num_attention_heads,
        mlp=model.mlp_width,
        vocabulary=model.vocab_size,
        length=model.seq_length,
        batch=config.run.micro_batch_size,
        micro_batches=micro_batches,
    )
