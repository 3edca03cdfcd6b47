"""How a checkpoint's settings differ from the flags'. Each flag says what it affects (config/effects.py)."""

from dataclasses import replace
from typing import Any

from megatron.checkpoint.source import Source
from megatron.config.effects import meanings
from megatron.config.flag import option
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig

Meanings = dict[tuple[str, ...], Any]


def differences(saved: Meanings, wanted: Meanings, there: str = "in the checkpoint") -> list[str]:
    """One phrase for each setting that both sides have, with other values."""

    def shown(value: Any) -> str:
        return ("on" if value else "off") if isinstance(value, bool | None) else str(value)

    return [
        f"{' / '.join(map(option, names))} is {shown(value)} {there} and {shown(wanted[names])} here"
        for names, value in saved.items()
        if wanted.get(names, value) != value
    ]


def model_differences(source: Source, model: ModelConfig, moe: MoEConfig) -> tuple[list[str], list[str]]:
    """Returns the differences in the tensors, but for the vocabulary, which may grow; and the others that change the
    logits.
    """
    saved, wanted = (source.model, source.moe), (replace(model, padded_vocab_size=source.model.vocab_size), moe)
    tensors, logits = (differences(meanings(on, *saved), meanings(on, *wanted)) for on in ("tensors", "logits"))
    return tensors, logits
