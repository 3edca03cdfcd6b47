"""The optimizer's state on the host: the same results, copies that overlap, the plan's bytes, and clear errors."""

import json
from datetime import timedelta
from unittest import mock

import pytest
import torch

from megatron.config import parse
from megatron.config.notices import notices
from megatron.errors import UserError
from megatron.job import host_memory as machine
from megatron.optim.optimizer import Optimizer
from megatron.parallel.host_group import HostGroup
from megatron.parallel.mesh import Mesh
from megatron.planner.host import host_memory
from megatron.planner.rank import RankPlan
from megatron.tools.selfcheck.compare import CPU, LLAMA, RATES, SMALL, Case, build_engine, random_batches
from tests.parallel.exact import EP, PP, SPLITS, TP
from tests.parallel.test_lora import LORA, assert_like_merged, run_adapted

OFFLOAD = "--optimizer-cpu-offload"
HALF = f"{OFFLOAD} --optimizer-offload-fraction 0.5"
MUON = "--optimizer muon --muon-fp32-matmul-prec highest"
NARROW = "--exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"


@pytest.mark.parametrize(
    "flags",
    [
        f"{OFFLOAD} --zero-stage 1",
        f"{HALF} --zero-stage 3 --pair-micro-batches on {LLAMA}",
        f"{HALF} --zero-stage 2 {MUON} --muon-nesterov {EP} 2 --num-experts 3",
        f"{OFFLOAD} {PP} 2 --optimizer sgd",
        pytest.param(f"{OFFLOAD} {MUON}", marks=pytest.mark.slow),
        pytest.param(f"{OFFLOAD} {MUON} {TP} 2 {SPLITS['seq2']}", marks=pytest.mark.slow),
    ],
)
def test_ranks_match_one_process(pool, flags):
    pool.assert_exact(Case(2, flags, steps=2))


def test_adapters_match_the_merged_model(pool):
    case = Case(2, f"{LORA} {LLAMA} {OFFLOAD} --zero-stage 3", steps=2)
    assert_like_merged(case, pool.run(run_adapted, case))


def alone(flags, precision="--bf16"):
    case = Case(1, flags, precision=precision)
    return build_engine(case, Mesh(case.config, CPU, alone=True))


def state_after(engine, steps):
    for iteration in range(1, steps + 1):
        engine.step(random_batches(engine.config, 1, iteration), iteration, RATES)
    return {(kind, each.name): each.tensor.clone() for kind, shards in engine.state().items() for each in shards}


@pytest.mark.parametrize("flags", ["", NARROW, "--optimizer muon --main-grads-dtype bf16"])
def test_half_precision_keeps_every_bit(flags):
    found, expected = (state_after(alone(f"{flags} {offload}"), 2) for offload in (HALF, ""))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("flags", [NARROW, MUON])
def test_a_skipped_step_changes_nothing(flags):
    engine = alone(f"{OFFLOAD} {flags}")
    before = state_after(engine, 1)
    engine.optimizer.update(RATES, torch.tensor(1.0), torch.tensor(1.0))
    torch.testing.assert_close(state_after(engine, 0), before, rtol=0, atol=0)


def test_compute_lies_between_each_copy_s_start_and_its_wait():
    engine, events = alone(OFFLOAD, ""), []
    engine.mesh.link.observers.append(lambda event, launch: events.append((event, launch)))

    def kernel(*args):
        events.append(("update", None))
        return engine.builder.kernels.adamw(*args)

    engine.optimizer = Optimizer(engine.config, engine.store, kernel, joins_spans=True)
    state_after(engine, 2)
    starts = {launch: at for at, (event, launch) in enumerate(events) if event == "launch"}
    waits = {launch: at for at, (event, launch) in enumerate(events) if event == "wait"}
    assert starts.keys() == waits.keys() and len(starts) >= 2 * 2 * 16
    beside = {launch: {event for event, _ in events[start : waits[launch]]} for launch, start in starts.items()}
    # Only the last copy has nothing to hide it, since the state is read at once.
    assert [launch for launch, seen in beside.items() if not seen & {"update", "turn"}] == [list(starts)[-1]]
    # Two fetches a step travel beside its passes, as does the last write-back of the step before.
    kinds = [launch.kind for launch, seen in beside.items() if "turn" in seen]
    assert kinds == ["to_device", "to_device", "to_host", "to_device", "to_device"]


def held_and_planned(case, mesh):
    engine = build_engine(case, mesh)
    buckets, rank = engine.store.buckets, RankPlan.all_of(case.config, mesh.layout, [mesh.pp.rank])[0]
    offloaded = {slot.rectangle.name for bucket in buckets if bucket.offloaded for slot in bucket.slots}
    moments = [shard for shards in engine.optimizer.state().values() for shard in shards]
    host = [each.master for each in buckets if each.offloaded] + [s.tensor for s in moments if s.name in offloaded]
    device = [each.master for each in buckets if not each.offloaded]
    device += [shard.tensor for shard in moments if shard.name not in offloaded]
    device += [part for each in buckets for part in (each.weights, each.copy, each.grad_shard) if part is not None]
    device += [column for buffer in engine.optimizer._offload._buffers for column in buffer]

    def size(tensors):
        return sum({id(each.untyped_storage()): each.untyped_storage().nbytes() for each in tensors}.values())

    return (size(host), size(device)), (host_memory(rank).optimizer, sum(rank.state))


@pytest.mark.parametrize(
    "flags",
    [
        f"{HALF} --zero-stage 1 {EP} 2 --num-experts 4 --exp-avg-sq-dtype fp16",
        f"{OFFLOAD} --zero-stage 3 {MUON} {NARROW}",
        f"{HALF} {PP} 2 --mtp-num-layers 1 {LLAMA}",
    ],
)
def test_the_plan_has_the_bytes_of_host_and_device(pool, flags):
    for held, planned in pool.run(held_and_planned, Case(2, flags, precision="--bf16")):
        assert held == planned and min(held) > 0


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 1])
def test_the_fewest_buckets_that_have_the_fraction_are_offloaded(fraction):
    buckets = alone(f"{OFFLOAD} --optimizer-offload-fraction {fraction}").store.buckets
    sizes, wanted = (
        [len(each.master) for each in buckets if each.offloaded],
        fraction * sum(len(b.master) for b in buckets),
    )
    assert sum(sizes) >= wanted and (not sizes or sum(sizes[:-1]) < wanted)


def with_deepspeed(tmp_path, offload, *flags):
    path = tmp_path / "ds.json"
    path.write_text(json.dumps({"zero_optimization": {"stage": 2, **offload}}))
    return parse([*SMALL.split(), *flags, "--deepspeed_config", str(path)], 2)


def test_deepspeed_s_spellings(tmp_path):
    for offload, share in [
        ({"offload_optimizer": {"device": "cpu", "ratio": 0.3}}, 0.3),
        ({"offload_optimizer": {"device": "none"}}, 0),
        ({"cpu_offload": True}, 1),
        ({"cpu_offload": False, "offload_optimizer": {"device": "cpu"}}, 1),
    ]:
        assert with_deepspeed(tmp_path, offload).optimizer.offloaded_share == share
    with pytest.raises(UserError, match=r'offload_optimizer.device" in .* must be "cpu" or "none"'):
        with_deepspeed(tmp_path, {"offload_optimizer": {"device": "nvme"}})
    assert Case(1, "--cpu-optimizer").config.optimizer.offloaded_share == 1


@pytest.mark.parametrize("off", [{"offload_optimizer": {"device": "none"}}, {"cpu_offload": False}])
def test_the_flag_that_a_dry_run_offers_may_be_added_to_a_deepspeed_file_without_offload(tmp_path, off):
    assert with_deepspeed(tmp_path, off, OFFLOAD).optimizer.offloaded_share == 1


@pytest.mark.parametrize("key", [{"offload_param": {"device": "cpu"}}, {"cpu_offload_params": True}])
def test_deepspeed_s_offloaded_weights_are_refused_in_the_stage_that_reads_them(tmp_path, key):
    with pytest.raises(UserError, match=r"offload_param.* is not supported: .*--optimizer-cpu-offload"):
        with_deepspeed(tmp_path, {"stage": 3, **key})
    assert "offload_param" in notices(with_deepspeed(tmp_path, {"stage": 2, **key}))[0]


def write_machine(root, files):
    files = {"proc/sys/kernel/random/boot_id": "a\n", "proc/meminfo": "MemAvailable: 1048576 kB\n"} | files
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def refusal_on(case, mesh, root):
    with mock.patch.object(machine, "ROOT", root):
        try:
            return machine.check_host_memory(case.config, mesh, HostGroup(timedelta(seconds=60)))
        except UserError as error:
            return str(error)


# Each of two ranks needs 130 KiB, so only their sum is above these 200.
@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"proc/self/cgroup": "0::/\n"}, None),
        (
            {"proc/self/cgroup": "0::/\n", "proc/meminfo": "MemFree: 9 kB\nMemAvailable: 200 kB\n"},
            "has 200.00 KiB free",
        ),
        (
            {
                "proc/self/cgroup": "0::/job/task\n",
                "sys/fs/cgroup/job/task/memory.max": "max\n",
                "sys/fs/cgroup/job/memory.max": f"{300 * 1024}\n",
                "sys/fs/cgroup/job/memory.stat": f"file 9999\nanon {100 * 1024}\n",
            },
            "which is limited to 300.00 KiB, has 200.00 KiB free",
        ),
        (
            {"proc/self/cgroup": "4:memory:/docker/1\n", "sys/fs/cgroup/memory/memory.limit_in_bytes": "204800\n"},
            "which is limited to 200.00 KiB, has 200.00 KiB free",
        ),
    ],
    ids=["enough", "the machine", "cgroup v2", "cgroup v1"],
)
def test_too_little_host_memory_is_one_error_on_all_ranks(pool, tmp_path, files, cause):
    write_machine(tmp_path, files)
    first, second = pool.run(refusal_on, Case(2, OFFLOAD, precision="--bf16"), tmp_path)
    assert first == second
    assert (
        first is None if cause is None else first.startswith("Too little host memory: 2 ranks need") and cause in first
    )
