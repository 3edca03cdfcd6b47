"""OLMo 2, with norms after the branches and over all of Q and K, and OLMo 3, which adds windows.

OLMoE has the same norms of Q and K, the others before the branches, and experts.
"""

from megatron.checkpoint.hf import rope, windows
from megatron.checkpoint.hf.families.llama import DECODER, LLAMA_LIKE, POST_NORMS, ROUTER
from megatron.config.model import ModelConfig

BASE = 5e5  # of OLMo 3's windowed layers. In transformers 5 only rope_parameters changes it, and rope_theta does not.


def _own_head_width(model: ModelConfig) -> str | None:
    other = model.head_width * model.num_attention_heads != model.hidden_size
    return "needs heads of width --hidden-size / --num-attention-heads" if other else None


OLMO = DECODER.variant(
    "",
    names=POST_NORMS,
    defaults={"rms_norm_eps": 1e-5},
    accepted={"attention_bias": (False, None)},
    flags={"norm_placement": "post", "qk_layernorm": True, "qk_layernorm_scope": "projection"},
)
OLMO2 = OLMO.variant("Olmo2ForCausalLM", readers=(rope.read,), writers=(rope.write,))
OLMO3 = OLMO.variant(
    "Olmo3ForCausalLM",
    defaults={"rope_theta": BASE, "sliding_window": 4096},
    readers=(
        lambda config: windows.read(config, lambda layer: (layer + 1) % 4),
        lambda config: rope.read_by_layer(config, BASE),
    ),
    writers=(windows.write, lambda model, moe: rope.write_by_layer(model, moe, BASE)),
    reads=windows.KEYS,
)
OLMOE = LLAMA_LIKE.variant(
    "OlmoeForCausalLM",
    keys={"num_experts": "num_experts", "num_experts_per_tok": "moe_router_topk"},
    defaults={"rms_norm_eps": 1e-5},
    accepted={"attention_bias": (False, None), "clip_qkv": (None,)},  # it clips after the norms, and we before them
    readers=(lambda config: {"moe_router_pre_softmax": not config.get("norm_topk_prob")},),
    writers=(
        lambda model, moe: {"intermediate_size": moe.moe_ffn_hidden_size or model.mlp_width},
        lambda _, moe: {"norm_topk_prob": not moe.moe_router_pre_softmax},
    ),
    reads=("norm_topk_prob",),
    aliases={"num_local_experts": "num_experts"},
    harmless=ROUTER,
    rejects=(_own_head_width,),
    flags={"qk_layernorm": True, "qk_layernorm_scope": "projection"},
)
