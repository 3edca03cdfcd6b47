"""The peer on one GPU: transformers' Llama, with each block and the loss under torch.compile.

Its weights, gradients and moments are half precision, with no master copy. That is less work than ours.
"""

import importlib.util
import time
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu_parts import jobs, report
from benchmarks.gpu_parts.speed import DEVICE, ON_GPU, REHEARSAL, configure, medians, utilisation
from megatron.model.kernels import compute_dtype

NAME, MICRO_BATCHES = "The same in transformers, compiled", 8


def peer(extra: Sequence[str]) -> None:
    if importlib.util.find_spec("transformers") is None:
        return report(NAME, "transformers is not installed")
    import transformers

    config, changed = configure(jobs.LLAMA_1B, extra)
    shape, rows = config.model, config.run.micro_batch_size
    sizes = {
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.mlp_width,
        "num_hidden_layers": shape.num_layers,
        "num_attention_heads": shape.num_attention_heads,
        "head_dim": shape.head_width,
        "max_position_embeddings": shape.seq_length,
        "use_cache": False,
    }
    with DEVICE:
        llama = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("llama", **sizes))
        ids = torch.randint(shape.vocab_size, (rows, shape.seq_length + 1))
    llama.to(compute_dtype(config))
    optimizer = torch.optim.AdamW(llama.parameters(), lr=0.0, fused=True)

    @torch.compile(disable=REHEARSAL)
    def loss(x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(llama.lm_head(x).float().flatten(0, 1), labels.flatten())

    for block in () if REHEARSAL else llama.model.layers:
        block.compile()

    def step() -> float:
        start = time.perf_counter()
        preferred = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
        with sdpa_kernel(preferred, set_priority=True):
            for _ in range(MICRO_BATCHES):
                loss(llama.model(ids[:, :-1]).last_hidden_state, ids[:, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(llama.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if ON_GPU:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    seconds = medians({NAME: step})[NAME]
    text, _ = utilisation(config, MICRO_BATCHES * rows * shape.seq_length, seconds)
    report(NAME + changed, f"{text}, {seconds * 1e3:.0f} ms a step", "behind ours")
