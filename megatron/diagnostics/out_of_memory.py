"""Turns running out of memory into the flags that would help this job."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from domino.host import PinningError
from megatron.config import Config
from megatron.config.layout import Layout
from megatron.errors import UserError

# Only PyTorch's CUDA allocator has an exception class. These are the words of its CPU allocator, of CUDA, of NCCL,
# which takes each algorithm's buffers at its first use, and of cuBLAS.
ON_THE_HOST = "can't allocate memory"
BESIDE_PYTORCH = ("out of memory", "Failed to CUDA calloc", "Failed to CUDA malloc", "CUBLAS_STATUS_ALLOC_FAILED")
EARLY = "NCCL_RUNTIME_CONNECT=0 makes NCCL take its collectives' buffers at start-up, before PyTorch's cache has grown"


@contextmanager
def advising(config: Config) -> Iterator[None]:
    try:
        yield
    except PinningError as error:
        raise UserError(
            f"Cannot pin the memory that this job offloads to: {error}. Raise the limit on locked memory (ulimit -l, "
            "or Docker's --ulimit memlock=-1), or offload less. --no-pin-cpu-params leaves the optimizer's state "
            "unpinned, which is slower."
        ) from error
    except (RuntimeError, MemoryError) as error:
        text = str(error).strip()
        plain = isinstance(error, torch.OutOfMemoryError | MemoryError) or ON_THE_HOST in text
        if not plain and not any(words in text for words in BESIDE_PYTORCH):
            raise
        early = [EARLY] if not plain and "NCCL" in text else []
        advice = "".join(f"\n  {line}" for line in [*early, *remedies(config)])
        raise UserError(
            f"Out of memory ({text or 'on the host'}). These would help, the cheapest first:{advice}\n"
            "Add --dry-run to see what a rank holds, and --gpu-memory for the layouts that fit."
        ) from error


def remedies(config: Config) -> Iterator[str]:
    parallel, layout = config.parallel, Layout.of(config, config.world_size)
    replicated = layout.dp * layout.cp > 1
    if replicated and parallel.zero_stage == 0:
        yield "--use-distributed-optimizer shards the optimizer's state over the data-parallel ranks"
    if layout.tp > 1 and parallel.activation_sharding == "none":
        yield "--sequence-parallel shards the residual stream over the tensor-parallel ranks"
    if config.run.micro_batch_size > 1:
        yield f"a --micro-batch-size below {config.run.micro_batch_size}, at the same --global-batch-size"
    if not (config.compute.bf16 or config.compute.fp16):
        yield "--bf16 halves the activations"
    if parallel.recompute_granularity is None:
        yield "--recompute-activations recomputes the cheap activations in backward"
    if parallel.recompute_granularity != "full":
        yield "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1 keeps one input a layer"
    if replicated and parallel.zero_stage < 3:
        yield "--zero-stage 3 shards gradients and weights too"
    if not config.optimizer.optimizer_cpu_offload:
        yield "--optimizer-cpu-offload keeps the master weights and moments in the host's memory"
    yield "a larger --tensor-model-parallel-size or --pipeline-model-parallel-size, or --context-parallel-size"
