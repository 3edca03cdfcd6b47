"""A step of one rank of Llama-3-8B at TP 8 on the meta device, where a stray CPU tensor or a host read raises."""

from collections import Counter

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.memory import LLAMA_3_8B, META, long_documents, pretended, reads_of_meta
from megatron.engine.step import Engine
from megatron.tools.selfcheck.compare import DOCUMENTS, RATES, Case, random_batches
from tests.parallel.exact import BOTH_SPLITS, CP, PP, TP

KERNELS = {
    "cudnn": {"_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward"},
    "flash": {"_flash_attention_forward", "_flash_attention_backward"},
    "efficient": {"_scaled_dot_product_efficient_attention", "_scaled_dot_product_efficient_attention_backward"},
    "plain products": set(),
}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def step(flags, world=8, precision="--bf16", rank=3):
    """Returns the attention operators that ran, with their counts, after checking that the host read once."""
    case = Case(world, f"{LLAMA_3_8B} {TP} 8 {flags}", precision=precision)
    with pretended(case, rank) as mesh:
        engine = Engine(case.config, mesh)
        batches = [long_documents(batch) for batch in random_batches(case.config, 1, device=META)]
        with reads_of_meta() as reads, Operators() as operators:
            engine.step(batches, 0, RATES)
    assert len(reads) == 1
    assert mesh.link.unfinished == 0
    assert operators.calls["_fused_adamw_"]
    return {name: count for name, count in operators.calls.items() if "attention" in name}


def test_the_whole_model():
    # Two slices along the sequence: the first has one block of keys, the second two.
    assert step("") == dict.fromkeys(KERNELS["cudnn"], 32 * 3)


@pytest.mark.parametrize("split", BOTH_SPLITS)
@pytest.mark.parametrize(
    ("kernel", "precision", "flags"),
    [
        ("cudnn", "--bf16", "--attention-backend fused"),
        ("flash", "--bf16", "--attention-backend flash"),
        ("flash", "--fp16", "--attention-dropout 0.1 --hidden-dropout 0.1 --window-size 1024,0"),
        ("flash", "--bf16", DOCUMENTS),
        ("efficient", "", ""),
        ("efficient", "", f"--attention-dropout 0.1 {DOCUMENTS}"),
        ("plain products", "--bf16", "--attention-backend unfused --attention-dropout 0.1"),
    ],
)
def test_each_attention_branch_in_both_passes(kernel, precision, flags, split):
    short = "--num-layers 1 --micro-batch-size 2 --seq-length 2048"
    assert set(step(f"{short} {flags} {BOTH_SPLITS[split]}", precision=precision)) == KERNELS[kernel]


@pytest.mark.parametrize(
    ("world", "flags"),
    [
        (16, f"{CP} 2 --sequence-parallel --zero-stage 1 --recompute-granularity selective"),
        (64, "--zero-stage 3 --activation-sharding hidden --grad-reduce-in-bf16 --fp32-residual-connection"),
        (16, f"{PP} 2 --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"),
    ],
)
def test_other_axes_add_no_host_read(world, flags):
    assert set(step(f"--num-layers 2 {flags}", world, rank=world - 1)) == KERNELS["cudnn"]


@pytest.mark.parametrize(
    ("kernel", "flags"),
    [
        (
            "cudnn",
            "--multi-latent-attention --num-query-groups 32 --q-lora-rank 1536 --qk-layernorm --mtp-num-layers 1",
        ),
        ("flash", "--softmax-type learnable --window-size 127,0 --qk-layernorm --qk-layernorm-scope projection"),
        ("flash", f"--softmax-type off-by-one --attention-output-gate {DOCUMENTS}"),
    ],
)
def test_latent_attention_and_sinks_use_fused_attention_and_add_no_host_read(kernel, flags):
    assert set(step(f"--num-layers 1 --seq-length 2048 {flags}")) == KERNELS[kernel]


def test_a_second_read_would_be_seen():
    case = Case(1, "--num-layers 1")
    with pretended(case) as mesh, reads_of_meta() as reads:
        loss = Engine(case.config, mesh).backward(random_batches(case.config, 1, device=META), 0)
        assert reads == []
        with pytest.raises(RuntimeError, match="meta"):
            loss.item()
