"""The flags that pick kernels, through the Engine."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from domino import fp8
from megatron.errors import UserError
from megatron.model import kernels
from megatron.model.kernels import choose_kernels
from megatron.parallel.mesh import Mesh
from megatron.tools.selfcheck.compare import CPU, LLAMA, RATES, Case, build_engine, random_batches, run_engine
from tests.model import vendor_stand_ins as stand_ins
from tests.ranks import Ranks

SEQ = "--input-split-dim seq"
TP2 = f"--tensor-model-parallel-size 2 {SEQ}"
EXPERTS = "--num-experts 3 --moe-router-topk 3"  # every token visits every expert, so rounding changes no choice


@pytest.fixture
def ranks():
    with Ranks(2, timeout=120) as two:
        yield two


def fp32(world, flags, **options):
    return Case(world, flags, precision="", **options)


def run(case):
    mesh = Mesh(case.config, CPU)
    outcome = run_engine(case, mesh)
    dist.barrier()
    mesh.close()
    return outcome


def worst(case, flag):
    """The largest relative difference that `flag` makes to this rank's loss, gradients and weights."""
    found, expected = run(replace(case, flags=f"{case.flags} {flag}")), run(case)
    differences = [abs(found.numbers[name] / value - 1) for name, value in expected.numbers.items()]
    for kind, shards in expected.shards.items():
        ours, theirs = (torch.cat([shard.tensor.flatten() for shard in side]) for side in (found.shards[kind], shards))
        differences.append(float((ours - theirs).norm() / theirs.norm()))
    return float(torch.tensor(differences).max())


@pytest.mark.parametrize(
    "flags",
    [
        f"{TP2} --sequence-parallel --weight-split-count 2",
        f"{LLAMA} {SEQ} --zero-stage 3 --no-fused-qkv",
        f"{LLAMA} {EXPERTS} --expert-model-parallel-size 2",
    ],
)
def test_fp8_gradients_are_near_the_exact_ones(flags, ranks):
    for difference in ranks.run(worst, fp32(2, flags), "--fp8-format hybrid"):
        assert 0.01 < difference < 0.25


def count_weights_quantised(case):
    count, losses = [], []

    def quantise(x, into):
        count[-1] += x.untyped_storage().data_ptr() in {p.untyped_storage().data_ptr() for p in weights}
        return fp8.quantise(x, into)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "quantise", quantise)
        mesh = Mesh(case.config, CPU)
        engine = build_engine(case, mesh)
    weights, batches = list(engine.model.parameters()), random_batches(case.config, 2)
    for iteration in range(4):
        count.append(0)
        losses.append(engine.step(batches, iteration, RATES).loss)
    dist.barrier()
    mesh.close()
    return count, losses


@pytest.mark.parametrize("flags, passes", [(TP2, 1), (f"{SEQ} --zero-stage 3", 4)])
def test_fp8_weights_are_quantised_once_for_all_slices_and_anew_after_each_update(flags, passes, ranks):
    case = fp32(2, f"{flags} --num-layers 4 --fp8-format e4m3")
    for counts, losses in ranks.run(count_weights_quantised, case):
        # Four matrices a layer, once a step. ZeRO 3 keeps them for neither backward nor the next micro-batch.
        assert counts == [4 * 4 * passes] * 4
        assert losses == sorted(losses, reverse=True)


@pytest.mark.parametrize("flags", [f"{SEQ} --zero-stage 1", f"{LLAMA} {EXPERTS} --expert-model-parallel-size 2"])
def test_fp8_weights_that_are_quantised_for_each_pass_give_the_same_losses(flags, ranks):
    cases = (fp32(2, f"{flags} --fp8-format hybrid {more}") for more in ("", "--fp8-param-gather"))
    for (once, losses), (often, same) in zip(*(ranks.run(count_weights_quantised, case) for case in cases)):
        assert often == [4 * count for count in once] and min(once) > 0  # two passes of two micro-batches
        assert same == losses


def storages_of_fp8_weights(case):
    """Returns the addresses of the memory that building the model took, and of that which the copies then lie in."""
    engine = build_engine(case, Mesh(case.config, CPU))
    matmuls = engine.builder.kernels.matmuls
    reserved = matmuls._reserved._rest.untyped_storage().data_ptr()
    engine.step(random_batches(case.config, 1), 0, RATES)
    return reserved, {each.untyped_storage().data_ptr() for _, copy in matmuls._weights.values() for each in copy[:3]}


@pytest.mark.parametrize("flags", [f"{TP2} --weight-split-count 3", f"{LLAMA} {EXPERTS} --mtp-num-layers 1"])
def test_fp8_weights_get_their_memory_before_any_activation(flags, ranks):
    for reserved, used in ranks.run(storages_of_fp8_weights, fp32(2, f"{flags} --fp8-format hybrid")):
        assert used == {reserved}


def with_library(case, flag):
    with pytest.MonkeyPatch.context() as patch:
        calls = stand_ins.install(patch, flag)
        choose_kernels(replace(case, flags=f"{case.flags} {flag}").config, CPU)
        at_start = calls.copy()
        calls.clear()
        return worst(case, flag), set(calls - at_start)


@pytest.mark.parametrize(
    "flag, flags, used",
    [
        ("--use-transformer-engine", TP2, {"general_gemm", "layernorm_fwd", "layernorm_bwd"}),
        (
            "--use-transformer-engine",
            f"{LLAMA} {SEQ} --context-parallel-size 2 --qk-layernorm --num-attention-heads 1",  # one rank has no head
            {"rmsnorm_fwd", "rmsnorm_bwd", "general_gemm"},
        ),
        ("--use-apex", f"{LLAMA} {SEQ} --zero-stage 3", {"wgrad_gemm_accum_fp32", "fused_rms_norm_affine"}),
    ],
)
def test_a_librarys_kernels_train_the_same_model(flag, flags, used, ranks):
    # Adam would blow up the rounding of a gradient that is truly 0, but for a large epsilon.
    for difference, called in ranks.run(with_library, fp32(2, f"{flags} --adam-eps 1e-3", steps=2), flag):
        assert difference < 1e-5
        assert called == used | {"multi_tensor_adam_capturable"}


def test_start_up_names_the_attention_kernel_and_explains_fp8():
    def notices(flags, device):
        return " ".join(choose_kernels(Case(1, flags, precision="--bf16").config, torch.device(device)).notices)

    assert notices("--attention-backend flash", "meta") == "Attention kernel: flash2."
    assert "kernel: cpu. --attention-backend flash cannot" in notices("--attention-backend flash", "cpu")
    assert "fused cannot" in notices("--attention-backend fused --reset-attention-mask", "meta")
    assert "current, not delayed" in notices("--fp8-format hybrid", "cpu")
    assert "depend on the split" in notices("--fp8-format hybrid", "cpu")


def test_fp8_on_an_older_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(kernels, "choose", lambda *call, **options: "flash2")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    with pytest.raises(UserError, match="--fp8-format needs an Ada, Hopper or later GPU, not NVIDIA A100"):
        choose_kernels(fp32(1, "--fp8-format e4m3").config, torch.device("cuda", 0))


def compiled_difference(case):
    difference = worst(case, "--compile")
    return (
        difference,
        torch._dynamo.utils.counters["stats"]["unique_graphs"],
        torch._dynamo.utils.counters["graph_break"],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "case, limit",
    [
        (
            Case(
                2, f"{LLAMA} {TP2} --activation-sharding hidden --recompute-activations --hidden-dropout 0.1", steps=1
            ),
            1e-9,
        ),
        (fp32(2, f"{SEQ} --seq-length 16 --zero-stage 3 --fp8-format hybrid --num-layers 1"), 0.02),
    ],
    ids=["llama", "fp8"],
)
def test_compiled_kernels_give_the_same_results(case, limit):
    with Ranks(2, timeout=900) as two:
        for difference, graphs, breaks in two.run(compiled_difference, case):
            assert difference < limit
            assert graphs > 3 and not breaks


def compile_without_a_compiler(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))
        patch.setattr("torch._inductor.config.cpp.cxx", (None, str(folder / "g++")))
        with pytest.raises(UserError) as refusal:
            choose_kernels(fp32(1, "--compile").config, CPU)
    return str(refusal.value)


@pytest.mark.slow
def test_compile_without_a_compiler_says_so(tmp_path):
    with Ranks(1, timeout=300) as one:
        (message,) = one.run(compile_without_a_compiler, tmp_path)
    assert message.startswith("--compile needs a C++ compiler") and "\n" not in message
