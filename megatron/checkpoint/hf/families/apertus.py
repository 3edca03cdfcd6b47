"""Apertus: Llama with norms of Q and K, and an MLP without a gate, whose activation is xIELU."""

from megatron.checkpoint.hf import rope
from megatron.checkpoint.hf.families.llama import DECODER
from megatron.checkpoint.hf.family import Settings
from megatron.spec.mlp import XIELU_EDGE, XIELU_SLOPE

BASE = 12e6
ROPE = {"rope_type": "llama3", "rope_theta": BASE, "factor": 8.0, **rope.LLAMA3}  # unless a config says otherwise


def _constants(config: Settings) -> dict[str, float]:
    layers, values = range(config["num_hidden_layers"]), {"beta": XIELU_SLOPE, "eps": XIELU_EDGE}
    return {f"model.layers.{layer}.mlp.act_fn.{name}": values[name] for layer in layers for name in values}


APERTUS = DECODER.variant(
    "ApertusForCausalLM",
    names={
        r"layers\.(\d+)\.attention_norm": r"model.layers.\1.attention_layernorm",
        r"layers\.(\d+)\.mlp_norm": r"model.layers.\1.feedforward_layernorm",
        r"layers\.(\d+)\.mlp\.xielu_([pn])\w+\.weight": r"model.layers.\1.mlp.act_fn.alpha_\2",
    },
    defaults={"rms_norm_eps": 1e-5, "rope_theta": BASE},
    accepted={
        "hidden_act": ("xielu",),
        "attention_bias": (False, None),
        # Published configs have these. transformers computes only these values.
        "mlp_bias": (False,),
        "qk_norm": (True,),
        "post_norm": (False,),
    },
    readers=(lambda config: rope.read(config | {"rope_parameters": config.get("rope_parameters") or ROPE}),),
    writers=(lambda model, moe: {"rope_scaling": {"rope_type": "default"}} | rope.write(model, moe),),
    harmless={"hidden_dropout": 0},
    constants=(_constants,),
    flags={"swiglu": False, "xielu": True, "qk_layernorm": True},
)
