"""The flags of LoRA. They are a section of their own, since a base model is the same with and without adapters."""

from dataclasses import dataclass

from megatron.config.effects import LOGITS, NOTHING, TENSORS
from megatron.config.flag import flag
from megatron.config.model.base import LARGEST_FACTOR

EVERY_LINEAR = "all-linear"


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """LoRA"""

    lora_rank: int = flag(
        0, "Freeze the model, and train adapters of this rank. 0 trains the weights.", TENSORS, least=0, most=4096
    )
    lora_alpha: float | None = flag(
        None,
        "An adapter's output is scaled by this over its rank. Default: the rank.",
        LOGITS,
        above=0,
        most=LARGEST_FACTOR,
    )
    lora_dropout: float = flag(0.0, "Dropout on each adapter's input.", NOTHING, least=0, below=1)
    lora_targets: tuple[str, ...] = flag(
        (EVERY_LINEAR,), "The matrices that get adapters, such as q v, attention, or PEFT's q_proj.", TENSORS
    )
    lora_base: str | None = flag(
        None, "Where the base of the loaded adapters is, if not where they say.", NOTHING, never_empty=True
    )

    @property
    def scale(self) -> float:
        return (self.lora_alpha or self.lora_rank) / self.lora_rank

    @property
    def targets(self) -> list[str]:
        """The words of `--lora-targets`, which commas may separate too."""
        return " ".join(self.lora_targets).replace(",", " ").lower().split()
