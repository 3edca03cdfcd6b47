"""Experts on several ranks: fixed buffers inside CUDA graphs, and the side stream of eager passes."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from domino.group import Group
from megatron.model.moe.router import Router
from megatron.parallel import dispatch_limits
from megatron.parallel.experts import DeferredCollective, side_stream
from megatron.tools.selfcheck.compare import LLAMA, RATES, Case, build_engine, copies, random_batches
from tests.parallel.events import record_step
from tests.parallel.exact import EP, ETP, SPLITS, TP
from tests.simulated_gpu import device

ROUTED = f"""{LLAMA} {EP} 2 --num-experts 4 --moe-router-topk 1 --moe-router-pre-softmax
    --moe-router-force-load-balancing --num-layers 1 --micro-batch-size 1 --seq-length 192
    --max-position-embeddings 192 {SPLITS["none"]}"""


def with_a_changing_router(case, mesh):
    """From the second step to the third, every token chooses expert 0. Returns each step's figures, and the weights."""
    engine, steps = build_engine(case, mesh), []
    (router,) = (module for module in engine.model.modules() if isinstance(module, Router))
    logits, even = router._noise.clone(), router._noise[:, 0]
    router._noise = logits
    for iteration in range(7):
        logits[:, 0] = even + (12 if iteration in (1, 2) else 0)
        with device.counting() as counts, mock.patch.multiple(dispatch_limits, REVIEW=3):
            result = engine.step(random_batches(case.config, 1, iteration, mesh.dp.rank, mesh.device), iteration, RATES)
        steps.append((result.loss, result.grad_norm, result.skipped, counts["captures"] > 0, counts["replays"] > 0))
    weights = [shard.tensor for shard in copies(engine.state()["weight"])]
    return steps, weights, engine.optimizer.steps


def test_a_step_that_overflows_runs_again_and_the_buffers_follow_the_router(gpus):
    replayed, eager = (
        gpus.on_mesh(with_a_changing_router, Case(2, f"{ROUTED} --cuda-graphs {asked}", precision=""))
        for asked in ("on", "off")
    )
    for (steps, weights, updates), (eager_steps, eager_weights, _) in zip(replayed, eager):
        assert [step[:3] for step in steps] == [step[:3] for step in eager_steps] and updates == 7
        torch.testing.assert_close(weights, eager_weights, rtol=0, atol=0)
        # It captures at the start, after the overflow, and once a whole span between reviews has needed less.
        assert [step[3] for step in steps] == [True, False, True, False, False, False, True]
        assert all(step[4] for step in steps)


def host_waits(case, mesh):
    engine, found = build_engine(case, mesh), []
    for count in (2, 2, 3, 3):
        batches = random_batches(case.config, count, device=mesh.device)
        with device.counting() as counts:
            engine.step(batches, 0, RATES)
        found.append(counts["host_waits"])
    return found[3] - found[1]


def test_a_replayed_micro_batch_reads_nothing(gpus):
    flags = f"{LLAMA} {EP} 2 --num-experts 4 --num-layers 1 {SPLITS['seq2']}"
    assert gpus.on_mesh(host_waits, Case(2, flags, precision="")) == [0, 0]
    assert all(gpus.on_mesh(host_waits, Case(2, f"{flags} --cuda-graphs off", precision="")))


@pytest.mark.parametrize("order", ["links-last", "side-first", "side-last"])
def test_eager_dispatch_on_the_side_stream_is_exact(gpus, order):
    flags = f"--num-experts 5 {TP} 2 --sequence-parallel {EP} 2 {ETP} 1 {SPLITS['seq2']} --cuda-graphs off"
    gpus.assert_exact(Case(2, flags, micro_batches=1), order=order)


def launches(case, mesh, side):
    with mock.patch.dict("os.environ", CUDA_DEVICE_MAX_CONNECTIONS="32" if side else "1"):
        side_stream.cache_clear()
        try:
            return [(flight.launch[1:], bool(flight.under)) for flight in record_step(case, mesh)]
        finally:
            side_stream.cache_clear()


def test_the_host_reads_the_counts_behind_queued_matmuls_and_keeps_the_order_of_launches(gpus):
    """NCCL starts collectives in the order of launch, so a later one must not get ahead of the tokens."""
    case = Case(2, f"--num-experts 5 {EP} 2 {SPLITS['seq2']} --cuda-graphs off", micro_batches=1)
    deferred, at_once = (gpus.on_mesh(launches, case, side)[0] for side in (True, False))
    assert [launch for launch, _ in deferred] == [launch for launch, _ in at_once]
    counts = [hidden for launch, hidden in deferred if launch[:2] == ("all_gather", "ep_counts")]
    assert counts == [True] * 4


def test_a_pair_keeps_in_step_while_its_forwards_dispatch_is_put_off(gpus):
    flags = f"{LLAMA} --num-experts 4 {EP} 2 --num-layers 4 {SPLITS['none']} --cuda-graphs off --pair-micro-batches on"
    deferred, at_once = (gpus.on_mesh(launches, Case(2, flags), side)[0] for side in (True, False))
    assert [launch for launch, _ in deferred] == [launch for launch, _ in at_once]


def deferred_exchange(muted):
    """Long chains of kernels make each stream late in turn, and new tensors take whatever memory has been freed."""
    group, side = Group(dist.group.WORLD), torch.cuda.Stream()
    group.link.muted = muted
    group.all_to_all(torch.zeros(2, device="cuda"), [1, 1], [1, 1]).wait()
    x, total = torch.zeros(8, device="cuda"), torch.zeros(8, device="cuda")
    torch.cuda.synchronize()
    for _ in range(20):
        x += 1
    pending = DeferredCollective(lambda: group.all_to_all(x * 2, [4, 4], [4, 4]), side, group.link)
    result = pending.wait()
    for _ in range(20):
        total += result
    del pending, result
    with torch.cuda.stream(side):
        litter = [torch.full((8,), -1.0, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    del litter
    return total.tolist()


@pytest.mark.parametrize("muted", [False, True])
@pytest.mark.parametrize("order", device.ORDERS)
def test_a_deferred_collective_orders_both_streams_and_their_memory(gpus, order, muted):
    assert gpus.run(2, deferred_exchange, muted, order=order) == [[800.0] * 8] * 2
