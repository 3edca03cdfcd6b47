"""Granite: Llama with multipliers on the embedding, the branches and the scores, and a divisor of the logits."""

from megatron.checkpoint.hf.families.llama import LLAMA
from megatron.checkpoint.hf.family import Settings

MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier")

MULTIPLIED: Settings = dict(
    keys={key: key for key in MULTIPLIERS},
    defaults=dict.fromkeys((*MULTIPLIERS, "logits_scaling"), 1.0),
    readers=(lambda config: {"logits_multiplier": 1 / config["logits_scaling"]},),
    writers=(
        lambda model, _: {"attention_multiplier": model.score_scale, "logits_scaling": 1 / model.logits_multiplier},
    ),
    reads=("logits_scaling",),
)
GRANITE = LLAMA.variant("GraniteForCausalLM", **MULTIPLIED)
