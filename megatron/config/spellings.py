"""Flags that stand for other flags: shorthands, and the spellings of older Megatron, Domino and Megatron-DeepSpeed.

They are folded into the canonical fields when the command line is read, so no other code knows them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from megatron.config.flag import flag, option
from megatron.config.model import ACTIVATIONS
from megatron.config.model.hybrid import take_pattern_apart
from megatron.config.parallel import MOST_RANKS

Implied = tuple[str, dict[str, Any]]  # who asks, and for which field values
GradientType = Literal["auto", "fp32", "bf16", "fp16"]

ZERO_STAGE_OF_STRATEGY = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}


@dataclass(frozen=True, kw_only=True)
class Spellings:
    """Shorthands and other spellings"""

    sequence_parallel: bool = flag(False, "--activation-sharding sequence.")
    use_distributed_optimizer: bool = flag(False, "--zero-stage 1, unless a higher stage is asked for.")
    use_torch_fsdp2: bool = flag(False, "--zero-stage 3.")
    use_megatron_fsdp: bool = flag(False, "--zero-stage 3, or the stage of --data-parallel-sharding-strategy.")
    data_parallel_sharding_strategy: Literal["no_shard", "optim", "optim_grads", "optim_grads_params"] = flag(
        "optim_grads_params", "With --use-megatron-fsdp: --zero-stage 0, 1, 2 or 3."
    )
    megatron_fsdp_main_grads_dtype: GradientType = flag(
        "auto", "With --use-megatron-fsdp, either 16-bit type is --main-grads-dtype bf16."
    )
    megatron_fsdp_grad_comm_dtype: GradientType = flag(
        "auto", "Gradients are sent in the type in which they are kept, so fp32 keeps them in fp32."
    )
    tensor_parallel_num_weight_shards: int | None = flag(
        None, "Above TP: --zero-stage 3, which shards at least as far.", least=1
    )
    expert_tensor_parallel_num_weight_shards: int | None = flag(None, "Above the experts' TP: the same.", least=1)
    spmd_2d_sharding: int = flag(
        0,
        "TP of this size, ZeRO 3 over the other ranks, and hidden activations unless told otherwise. 0 is off.",
        aliases=("--spmd_2d_sharding",),
        least=0,
        most=MOST_RANKS,
    )
    grad_reduce_in_bf16: bool = flag(False, "--main-grads-dtype bf16.")
    accumulate_allreduce_grads_in_fp32: bool = flag(False, "--main-grads-dtype fp32, which is the default.")
    recompute_activations: bool = flag(False, "--recompute-granularity selective.")
    moe_layer_recompute: bool = flag(False, "--recompute-granularity selective, with moe among --recompute-modules.")
    checkpoint_activations: bool = flag(False, "--recompute-granularity full --recompute-method uniform.")
    checkpoint_num_layers: int = flag(1, "With --checkpoint-activations: --recompute-num-layers.", least=1)
    distribute_saved_activations: bool = flag(
        False,
        "With full recompute: --activation-sharding sequence, which cuts the kept inputs over TP.",
        aliases=("--distribute-checkpointed-activations", "--partition-activations"),
    )
    enable_cuda_graph: bool = flag(False, "--cuda-graphs on.", aliases=("--external-cuda-graph",))
    cuda_graph_impl: Literal["none", "local", "transformer_engine", "full_iteration"] | None = flag(
        None, "none is --cuda-graphs off, and the others are --cuda-graphs on."
    )
    overlap_moe_expert_parallel_comm: bool = flag(False, "--pair-micro-batches on.")
    mlp_chunks_for_training: int = flag(
        1, "Above 1: --input-split-dim seq --input-split-count N --pair-micro-batches off.", least=1, most=256
    )
    use_rotary_position_embeddings: bool = flag(False, "--position-embedding-type rope.")
    no_position_embedding: bool = flag(False, "No learned positions. Goes with --position-embedding-type rope or none.")
    no_pad_vocab_size: bool = flag(False, "--make-vocab-size-divisible-by 1.", aliases=("--disable-pad-vocab-size",))
    num_key_value_heads: int | None = flag(None, "--group-query-attention --num-query-groups N.", least=1)
    add_bias_linear: bool = flag(False, "Biases in linear layers, which is the default.")
    no_moe_router_bias: bool = flag(False, "No bias on the router's logits, as in older releases of Megatron.")
    use_te_activation_func: bool = flag(False, "--openai-gelu, Transformer Engine's form, if the activation is GELU.")
    heed_rope_flags: bool = flag(
        False, "Apply the flags of RoPE that Megatron ignores in some models, such as --rotary-percent under YaRN."
    )
    llama_model: bool = flag(False, "RMSNorm, SwiGLU and RoPE, unless other flags choose otherwise.")
    no_pipeline_parallel: bool = flag(False, "--pipeline-model-parallel-size 1.")
    deepspeed: bool = flag(False, "The script is Megatron-DeepSpeed's. DeepSpeed itself is not used.")
    deepspeed_config: str | None = flag(
        None,
        "DeepSpeed's JSON, read for batch sizes, precision, clipping and ZeRO.",
        aliases=("--deepspeed_config",),
        never_empty=True,
    )

    def demands(self) -> Iterator[Implied]:
        """What must hold. Another flag that says otherwise is an error."""
        no_graphs = self.cuda_graph_impl == "none" and not self.enable_cuda_graph
        plain: dict[str, dict[str, Any]] = {
            "sequence_parallel": {"activation_sharding": "sequence"},
            "use_torch_fsdp2": {"zero_stage": 3},
            "use_megatron_fsdp": {"zero_stage": ZERO_STAGE_OF_STRATEGY[self.data_parallel_sharding_strategy]},
            "spmd_2d_sharding": {"tensor_model_parallel_size": self.spmd_2d_sharding, "zero_stage": 3},
            "grad_reduce_in_bf16": {"main_grads_dtype": "bf16"},
            "accumulate_allreduce_grads_in_fp32": {"main_grads_dtype": "fp32"},
            "recompute_activations": {"recompute_granularity": "selective"},
            "moe_layer_recompute": {"recompute_granularity": "selective"},
            "checkpoint_activations": {"recompute_granularity": "full"},
            "enable_cuda_graph": {"cuda_graphs": "on"},
            "cuda_graph_impl": {"cuda_graphs": "off" if no_graphs else "on"},
            "overlap_moe_expert_parallel_comm": {"pair_micro_batches": "on"},
            "use_rotary_position_embeddings": {"position_embedding_type": "rope"},
            "no_pad_vocab_size": {"make_vocab_size_divisible_by": 1},
            "num_key_value_heads": {"group_query_attention": True, "num_query_groups": self.num_key_value_heads},
            "add_bias_linear": {"disable_bias_linear": False},
            "no_moe_router_bias": {"moe_router_bias": False},
            "no_pipeline_parallel": {"pipeline_model_parallel_size": 1},
        }
        if self.mlp_chunks_for_training > 1:  # most of a pair's passes are not sliced
            plain["mlp_chunks_for_training"] = {
                "input_split_dim": "seq",
                "input_split_count": self.mlp_chunks_for_training,
                "pair_micro_batches": "off",
            }
        return ((option(name), implied) for name, implied in plain.items() if getattr(self, name))

    def suggestions(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what holds unless the `given` values say otherwise."""
        values: dict[str, Any] = {}
        if self.use_distributed_optimizer:
            values["zero_stage"] = 1
        tp = given.get("tensor_model_parallel_size", 1)
        etp = given.get("expert_tensor_parallel_size", tp)
        if (self.tensor_parallel_num_weight_shards or 0) > tp or (
            self.expert_tensor_parallel_num_weight_shards or 0
        ) > etp:
            values["zero_stage"] = 3
        narrow = self.megatron_fsdp_main_grads_dtype in ("bf16", "fp16")
        if self.use_megatron_fsdp and narrow and self.megatron_fsdp_grad_comm_dtype != "fp32":
            values["main_grads_dtype"] = "bf16"
        # DeepSpeed's JSON can ask for this too, so it is read from the values.
        if given.get("distribute_saved_activations") and given.get("recompute_granularity") == "full" and tp > 1:
            values["activation_sharding"] = "sequence"
        if self.spmd_2d_sharding:
            values["activation_sharding"] = "hidden"
        if self.checkpoint_activations:
            values |= {"recompute_method": "uniform", "recompute_num_layers": self.checkpoint_num_layers}
        if self.llama_model:
            values |= {"normalization": "RMSNorm", "swiglu": True, "position_embedding_type": "rope"}
        return values


def fold(values: dict[str, Any], spellings: Spellings, others: list[Implied]) -> list[str]:
    """Writes what `spellings` and `others` imply into `values`, and returns the contradictions."""
    problems = []
    source: dict[str, str] = {}
    pattern = "--hybrid-layer-pattern", take_pattern_apart(values)
    for who, implied in [*spellings.demands(), pattern, *others]:
        for name, value in implied.items():
            if name not in values:
                values[name], source[name] = value, who
            elif values[name] != value:
                rival = _spell(name, values[name]) + (f" (from {source[name]})" if name in source else "")
                problems.append(f"{who} means {_spell(name, value)}, which contradicts {rival}; keep one.")
    suggested = spellings.suggestions(values)
    if values.keys() & ACTIVATIONS:
        suggested.pop("swiglu", None)
    for name, value in suggested.items():
        values.setdefault(name, value)
    if spellings.moe_layer_recompute and "moe" not in (modules := values.get("recompute_modules", ())):
        values["recompute_modules"] = (*modules, "moe")
    if values.get("optimizer") == "dist_muon" and not values.setdefault("zero_stage", 1):
        problems.append("--optimizer dist_muon means --zero-stage 1 or more; use --optimizer muon with stage 0.")

    if spellings.use_distributed_optimizer and values["zero_stage"] == 0:
        problems.append("--use-distributed-optimizer means --zero-stage 1, which contradicts stage 0; keep one.")
    if spellings.no_position_embedding and values.get("position_embedding_type") in (None, "learned_absolute"):
        problems.append("--no-position-embedding needs --position-embedding-type rope or none; add one of them.")
    if values.get("num_experts") == 0 or (values.get("num_experts") == 1 and "moe_router_topk" not in values):
        del values["num_experts"]  # the ways to ask for a dense model in Megatron and in Megatron-DeepSpeed
    if spellings.deepspeed and values.get("num_experts"):
        problems.append(
            "--num-experts with --deepspeed asks for DeepSpeed's router, which drops tokens and is not supported; "
            "without --deepspeed the model has Megatron's instead; see --moe-router-topk and --moe-layer-freq."
        )
    return problems


def _spell(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return option(name) if value else f"no {option(name)}"
    return f"{option(name)} {value}"
