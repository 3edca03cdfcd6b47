"""The families of Hugging Face models that we read and write. Each is a table, in a file with its relatives."""

from megatron.checkpoint.hf.families.apertus import APERTUS
from megatron.checkpoint.hf.families.deepseek import DEEPSEEK_V2, DEEPSEEK_V3
from megatron.checkpoint.hf.families.ernie import ERNIE4_5, ERNIE4_5_MOE
from megatron.checkpoint.hf.families.exaone import EXAONE4
from megatron.checkpoint.hf.families.gemma import GEMMA3
from megatron.checkpoint.hf.families.glm import GLM4, GLM4_MOE, GLM4_MOE_LITE
from megatron.checkpoint.hf.families.gpt2 import GPT2
from megatron.checkpoint.hf.families.gpt_oss import GPT_OSS
from megatron.checkpoint.hf.families.granite import GRANITE, GRANITE_HYBRID
from megatron.checkpoint.hf.families.lfm import LFM2, LFM2_MOE
from megatron.checkpoint.hf.families.llama import LLAMA
from megatron.checkpoint.hf.families.minimax import MINIMAX_M2
from megatron.checkpoint.hf.families.mistral import MINISTRAL3, MISTRAL, MIXTRAL
from megatron.checkpoint.hf.families.nemotron import NEMOTRON_H
from megatron.checkpoint.hf.families.olmo import OLMO2, OLMO3, OLMOE
from megatron.checkpoint.hf.families.olmo_hybrid import OLMO_HYBRID
from megatron.checkpoint.hf.families.phi import PHI3
from megatron.checkpoint.hf.families.qwen import QWEN2, QWEN2_MOE, QWEN3, QWEN3_MOE
from megatron.checkpoint.hf.families.qwen_hybrid import QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT
from megatron.checkpoint.hf.families.seed import SEED_OSS
from megatron.checkpoint.hf.families.smollm import SMOLLM3

# By model_type. An export takes the first that fits.
FAMILIES = {
    "gpt2": GPT2,
    "qwen2": QWEN2,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen3": QWEN3,
    "mixtral": MIXTRAL,
    "qwen3_moe": QWEN3_MOE,
    "qwen2_moe": QWEN2_MOE,
    "smollm3": SMOLLM3,
    "phi3": PHI3,
    "granite": GRANITE,
    "olmo2": OLMO2,
    "olmo3": OLMO3,
    "gemma3_text": GEMMA3,
    "gpt_oss": GPT_OSS,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v2": DEEPSEEK_V2,
    "glm4": GLM4,
    "glm4_moe": GLM4_MOE,
    "glm4_moe_lite": GLM4_MOE_LITE,
    "minimax_m2": MINIMAX_M2,
    "ernie4_5": ERNIE4_5,
    "ernie4_5_moe": ERNIE4_5_MOE,
    "seed_oss": SEED_OSS,
    "olmoe": OLMOE,
    "exaone4": EXAONE4,
    "ministral3": MINISTRAL3,
    "apertus": APERTUS,
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_next": QWEN3_NEXT,
    "olmo_hybrid": OLMO_HYBRID,
    "nemotron_h": NEMOTRON_H,
    "granitemoehybrid": GRANITE_HYBRID,
    "lfm2": LFM2,
    "lfm2_moe": LFM2_MOE,
}
