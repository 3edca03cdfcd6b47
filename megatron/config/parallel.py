"""How the work is laid out and computed. None of it changes the model."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from megatron.config.flag import flag

NORMS = "layernorm"  # what --recompute-modules calls the norm in front of every sublayer
SOFTMAX_BLOCK = 2**26  # logits that the loss widens to fp32 at a time

MOST_RANKS = 2**20
AttentionBackend = Literal["auto", "flash", "fused", "unfused", "local", "flash3", "flash2", "cudnn", "efficient"]


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """Layout"""

    tensor_model_parallel_size: int = flag(
        1, "Ranks that share each layer.", aliases=("--model-parallel-size",), least=1, most=MOST_RANKS
    )
    context_parallel_size: int = flag(
        1,
        "Ranks that share each sequence (Ulysses).",
        aliases=("--ds-sequence-parallel-size",),
        least=1,
        most=MOST_RANKS,
    )
    pipeline_model_parallel_size: int = flag(1, "Pipeline stages.", least=1, most=MOST_RANKS)
    expert_model_parallel_size: int = flag(1, "Ranks that share each layer's experts.", least=1, most=MOST_RANKS)
    expert_tensor_parallel_size: int | None = flag(
        None, "Ranks that share each expert. Default: TP. At 1, EP can use the TP ranks too.", least=1, most=MOST_RANKS
    )
    num_layers_per_virtual_pipeline_stage: int | None = flag(
        None, "Interleave the pipeline, in chunks of this size.", least=1
    )
    num_virtual_stages_per_pipeline_rank: int | None = flag(
        None, "Interleave the pipeline, with this many chunks.", least=1
    )
    decoder_first_pipeline_num_layers: int | None = flag(None, "Layers of the first stage.", least=1)
    decoder_last_pipeline_num_layers: int | None = flag(None, "Layers of the last stage.", least=1)
    account_for_embedding_in_pipeline_split: bool = flag(False, "The embedding takes a layer's place in its stage.")
    account_for_loss_in_pipeline_split: bool = flag(False, "The head and the loss take a layer's place in theirs.")
    pipeline_model_parallel_layout: str | None = flag(
        None, "Every stage, as in 'Et*3|(tt|)*5,mL': E embedding, t layer, m multi-token prediction, L loss."
    )
    activation_sharding: Literal["none", "sequence", "hidden"] = flag("none", "Cut the residual stream over TP ranks.")
    keep_gathered_activations: bool = flag(
        False, "Store a sharded stream's gathered copies, so that backward need not gather them again."
    )
    zero_stage: Literal[0, 1, 2, 3] = flag(0, "Shard the optimizer (1), also gradients (2), also weights (3).")
    fsdp_size: int | None = flag(
        None, "Shard in groups of this many ranks, and replicate across them. Default: all.", least=1, most=MOST_RANKS
    )
    attention_weight_sharding: Literal["ep", "fsdp", "both", "none"] | None = flag(
        None, "Axes that shard attention weights under ZeRO 3. Default: ep when EP is above 1, else fsdp."
    )
    input_split_dim: Literal["batch", "seq", "none", "auto"] | None = flag(
        None,
        "How micro-batches are sliced. Default: none with no collective to hide; else auto on GPUs; on CPUs and under "
        "--deterministic-mode, batch, or seq at micro-batch 1.",
    )
    input_split_count: int = flag(2, "Slices of each micro-batch. Sizes need not divide.", least=1, most=256)
    pair_micro_batches: Literal["auto", "on", "off"] = flag(
        "auto",
        "Run one micro-batch's forward under another's backward. auto: timed wherever the split is, and else off.",
    )
    ep_overlap_early_attn_memory_release: bool = flag(
        False, "A pair's forward stays one layer further behind its backward, which saves a layer's activations."
    )
    pipeline_schedule: Literal["1f1b", "zero-bubble"] = flag(
        "1f1b", "zero-bubble sends each input gradient on at once, and keeps weight gradients for the gaps."
    )
    weight_split_count: int = flag(
        1, "Column chunks of each row-parallel weight, each with its own collective.", least=1, most=256
    )
    recompute_granularity: Literal["selective", "full"] | None = flag(
        None, "Compute activations again in backward: those of --recompute-modules, or whole layers."
    )
    recompute_modules: tuple[str, ...] = flag(
        (), "Selective: the parts of a layer, by Megatron's names. Default: the norms and the MLPs' activations."
    )
    recompute_method: Literal["uniform", "block"] | None = flag(
        None, "Full: all layers in groups of N, or the first N."
    )
    recompute_num_layers: int | None = flag(None, "N of --recompute-method.", least=1)
    keep_attention_output: bool = flag(False, "Full: also store attention's output, so that its kernel runs once.")
    distributed_backend: Literal["nccl", "gloo"] = flag("nccl", "Back end on GPUs. CPUs always use gloo.")
    distributed_timeout_minutes: float = flag(
        10, "Give up on a rank that is silent for this long.", least=0.01, most=10**6
    )
    nccl_communicator_config_path: str | None = flag(None, "YAML file of NCCL options per group.")
    high_priority_stream_groups: tuple[str, ...] = flag(
        (),
        "Groups whose NCCL streams get high priority. Default: tp, cp, ep under CUDA graphs, if no file sets options.",
    )

    def recomputes(self, module: str, *, usually: bool = False) -> bool:
        """Says whether selective recompute takes this module. Those that it `usually` takes make the default list."""
        if self.recompute_granularity != "selective":
            return False
        return module in map(str.lower, self.recompute_modules) if self.recompute_modules else usually

    @property
    def recomputes_norms(self) -> bool:
        return self.recomputes(NORMS, usually=True)

    def problems(self) -> list[str]:
        found = []
        if self.num_layers_per_virtual_pipeline_stage and self.num_virtual_stages_per_pipeline_rank:
            found.append(
                "--num-layers-per-virtual-pipeline-stage and --num-virtual-stages-per-pipeline-rank both set the "
                "interleaving; keep one."
            )
        if self.weight_split_count > 1 and self.activation_sharding == "hidden":
            found.append(
                f"--weight-split-count {self.weight_split_count} and --activation-sharding hidden both cut a matmul's "
                "columns; use --activation-sharding sequence, or --weight-split-count 1."
            )
        if self.attention_weight_sharding is not None and self.zero_stage != 3:
            found.append("--attention-weight-sharding needs --zero-stage 3: no lower stage shards weights.")
        return found


class Compression(NamedTuple):
    """What travels in 8 bits."""

    activations: bool = False
    gradients: bool = False

    @property
    def fields(self) -> dict[str, Any]:
        return {f"compress_{name}": "int8" if on else "none" for name, on in self._asdict().items()}

    @property
    def flags(self) -> str:
        return " ".join(f"--compress-{name} int8" for name, on in self._asdict().items() if on)


@dataclass(frozen=True, kw_only=True)
class ComputeConfig:
    """Precision and kernels"""

    bf16: bool = flag(False, "Compute in bfloat16, with fp32 master weights.")
    fp16: bool = flag(False, "Compute in float16, with fp32 master weights and a loss scale.")
    fp64: bool = flag(False, "Compute in float64, to compare layouts.")
    fp32_residual_connection: bool = flag(False, "Keep the residual stream in fp32.")
    main_grads_dtype: Literal["fp32", "bf16"] = flag("fp32", "Type in which gradients are summed and sent.")
    fp8_format: Literal["e4m3", "hybrid"] | None = flag(None, "FP8 matmuls in the layers' linears.")
    fp8_param_gather: bool = flag(False, "Keep no lasting FP8 copies of the weights, and quantise them for each pass.")
    compress_activations: Literal["none", "int8"] = flag(
        "none", "Send activations and their gradients in 8 bits, over TP, Ulysses, experts and pipelines."
    )
    compress_gradients: Literal["none", "int8"] = flag("none", "Send data-parallel and ZeRO gradient sums in 8 bits.")
    no_fused_qkv: bool = flag(False, "Separate query, key and value projections.")
    attention_backend: AttentionBackend = flag(
        "auto", "Preferred attention kernel on GPUs. fused is cudnn; unfused and local are plain matmuls."
    )
    logits_chunk_size: int = flag(
        2**29, "Most logits that a slice holds at once; past it they are recomputed.", least=1
    )
    fused_kernels: Literal["auto", "on", "off"] = flag(
        "auto", "Triton kernels for the work between matmuls. auto: on GPUs. on: also under Triton's interpreter."
    )
    cuda_graphs: Literal["auto", "on", "off"] = flag(
        "auto", "Replay each micro-batch as a CUDA graph where the job allows. on: also with your own block or loss."
    )
    compile: bool = flag(False, "Norms, activations and RoPE from torch.compile, in place of the fused kernels.")
    use_transformer_engine: bool = flag(False, "Use Transformer Engine's kernels.")
    use_apex: bool = flag(False, "Use apex's kernels.")
    deterministic_mode: bool = flag(False, "Repeatable results on GPUs, at some cost in speed.")

    @property
    def compression(self) -> Compression:
        return Compression(self.compress_activations != "none", self.compress_gradients != "none")

    def problems(self) -> list[str]:
        found = []
        if self.bf16 + self.fp16 + self.fp64 > 1:
            found.append("--bf16, --fp16 and --fp64 each set the precision; keep one.")
        if self.use_transformer_engine and self.use_apex:
            found.append("--use-transformer-engine and --use-apex replace the same kernels; keep one.")
        inexact = {
            "--fused-kernels on": self.fused_kernels == "on",
            "--fp8-format": self.fp8_format,
            "--main-grads-dtype bf16": self.main_grads_dtype == "bf16",
            "--use-transformer-engine": self.use_transformer_engine,
            "--use-apex": self.use_apex,
        }
        return found + [
            f"{name} has no float64 form; drop it or --fp64." for name in inexact if inexact[name] and self.fp64
        ]
