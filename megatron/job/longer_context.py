"""`--extend-context`: a resume at another sequence length, with other RoPE settings.

A checkpoint counts its position and its schedule in samples. They are counted again in samples of the new length, so
that the run stands at the same number of tokens.
"""

import re
from dataclasses import replace
from typing import Any

from megatron.checkpoint import Source
from megatron.config.model import ModelConfig

CONTEXT_FLAGS = re.compile(r"^(window_|yarn_|no_yarn_|longrope_|mscale|rope_|rotary_(base|seq|scaling))|rope_scaling")


def with_context_of(source: Source, model: ModelConfig) -> ModelConfig:
    """`model` without the changes that `--extend-context` allows: RoPE's base, how it is stretched, and the windows."""
    names = [name for name in vars(model) if CONTEXT_FLAGS.search(name)]
    if source.model.rope_kind and model.rope_kind:
        names.append("position_embedding_type")
    return replace(model, **{name: getattr(source.model, name) for name in names})


def recounted(source: Source, seq_length: int) -> dict[str, Any]:
    """Returns the checkpoint's progress in samples of this length.

    Counts are rounded up, and the schedule's lengths may be fractions.
    """
    assert source.progress is not None
    progress, old, new = source.progress, source.model.seq_length, seq_length
    if old == new:
        return progress
    counts = {name: -(-progress.get(name, 0) * old // new) for name in ("consumed_train_samples", "schedule_samples")}
    saved = progress.get("schedule", {})
    schedule = saved | {name: value * old / new for name, value in saved.items() if name.endswith("_samples")}
    if "train_samples" in saved:
        schedule["train_samples"] = -(-saved["train_samples"] * old // new)
    return progress | counts | {"schedule": schedule}
