"""What tokens' way to their experts costs, when it travels, and its worst cases."""

from unittest import mock

import pytest
import torch

from benchmarks.memory import measure
from megatron.config.notices import notices
from megatron.model.moe.router import Router
from megatron.tools.selfcheck import compare
from megatron.tools.selfcheck.compare import LLAMA, RATES, Case, build_engine, random_batches
from tests.parallel.events import record_step
from tests.parallel.exact import BOTH_SPLITS, EP, ETP, SPLITS, TP, assert_match
from tests.parallel.test_overlap import flights, hidden_by_another_slice, of_layers

FOLDED = f"{TP} 2 --sequence-parallel {EP} 2 {ETP} 1"
SHARED = "--moe-shared-expert-intermediate-size 11"


def favouring_expert_0():
    draw = compare.random_weights

    def weights(*arguments):
        drawn = draw(*arguments)
        for name in (name for name in drawn if name.endswith("router.bias")):
            drawn[name][0] = 12
        return drawn

    return mock.patch.object(compare, "random_weights", weights)


def lopsided(case, mesh):
    with favouring_expert_0():
        load = build_engine(case, mesh).step(random_batches(case.config, 1), 0, RATES).figures["expert_load"]
        assert [shares[0] for shares in load.values()] == [1, 1]
        return compare.run_engine(case, mesh)


@pytest.mark.parametrize("layout", [f"{EP} 2 --zero-stage 3", FOLDED])
def test_all_tokens_may_go_to_one_expert(pool, layout):
    case = Case(2, f"--num-experts 4 --moe-router-topk 1 --moe-router-pre-softmax --moe-router-bias {layout}", steps=1)
    outcomes = pool.run(lopsided, case)
    with favouring_expert_0():
        assert_match(case, outcomes)


def sent_and_chosen(case, mesh):
    choices, forward = [], Router.forward

    def noted(*arguments):
        found = yield from forward(*arguments)
        choices.append(found[0].tolist())
        return found

    with mock.patch.object(Router, "forward", noted):
        launches = [flight.launch for flight in record_step(case, mesh)]
    return next(each.bytes for each in launches if each.group == "ep"), choices[0]


def test_a_token_goes_to_a_rank_once(pool):
    case = Case(2, f"{EP} 2 --num-experts 8 --moe-router-topk 3 --num-layers 1")
    for size, choices in pool.run(sent_and_chosen, case):
        visits = sum(len({expert // 4 for expert in token}) for token in choices)
        assert size == visits * 24 * 8 and len(choices) < visits < 2 * len(choices)


def stored_and_sent(case, mesh):
    launches = []
    mesh.link.observers.append(lambda event, launch: event == "launch" and launches.append(launch))
    return measure(case, mesh)[0].stored, sum(each.bytes for each in launches if each.group.startswith("ep"))


def test_a_folded_rank_stores_and_sends_for_its_own_tokens_alone(pool):
    tokens, hidden, width = 128, 256, 96  # Qwen3-235B's proportions
    flags = f"""{LLAMA} {FOLDED} {EP} 4 --num-layers 1 --hidden-size {hidden} --moe-ffn-hidden-size {width}
        --num-experts 8 --moe-router-pre-softmax --micro-batch-size 1 --seq-length {tokens}
        --max-position-embeddings {tokens} --moe-router-topk"""
    cases = (Case(4, f"{flags} {k}", micro_batches=1, steps=1, precision="--bf16") for k in (1, 5))
    (stored, sent), (more, _) = (torch.tensor(pool.run(stored_and_sent, case)).double().mean(0) for case in cases)
    # Against a rank that routes every token, to half of an expert's width, and stores the expert's output.
    assert 0.5 < sent / (4 * tokens * hidden * 2) <= 0.55
    assert 0.4 < (more - stored) / (4 * tokens * (2 * hidden + 2 * width) * 2) <= 0.55


@pytest.mark.parametrize("split", BOTH_SPLITS)
@pytest.mark.parametrize(("world", "layout"), [(2, FOLDED), (2, f"{TP} 2 {EP} 2 {ETP} 1"), (4, f"{FOLDED} {EP} 4")])
def test_another_slice_computes_under_folded_all_to_alls(pool, world, layout, split):
    middle = of_layers(flights(pool, world, f"{layout} --num-experts 5 {BOTH_SPLITS[split]}")[0], ["layers.1"])
    assert sum(flight.launch.group == "ep" for flight in middle) == 8
    assert [flight.launch for flight in middle if not hidden_by_another_slice(flight)] == []


def test_the_shared_expert_computes_under_the_dispatch_and_its_backward(pool):
    rank = flights(pool, 2, f"{EP} 2 --num-experts 5 {SHARED} {SPLITS['none']} --num-layers 1")[0]
    hidden = [any(11 in product.sizes for product in flight.under) for flight in of_layers(rank)]
    assert hidden == [True, False, False, True]


def logged_losses(case, mesh):
    return list(build_engine(case, mesh).step(random_batches(case.config, 1), 0, RATES).extra)


def test_the_routers_losses_come_in_the_order_of_megatrons_log(pool):
    case = Case(1, "--num-experts 3 --moe-z-loss-coeff 0.1 --moe-aux-loss-coeff 0.1")
    assert pool.run(logged_losses, case) == [["load_balancing_loss", "z_loss"]]


def busiest_share(case, mesh):
    with favouring_expert_0():
        engine = build_engine(case, mesh)
    result = engine.step(random_batches(case.config, 1), 0, RATES)
    assert all(each.tensor.any() for each in engine.gradients() if "router" in each.name)
    return max(max(shares) for shares in result.figures["expert_load"].values())


def test_forced_balance_overrules_the_router_and_says_so(pool):
    flags = f"{LLAMA} {FOLDED} --num-experts 4 --moe-router-bias --seq-length 200 --max-position-embeddings 200"
    forced = Case(2, f"{flags} --moe-router-force-load-balancing")
    assert pool.run(busiest_share, Case(2, flags))[0] == 0.5
    assert pool.run(busiest_share, forced)[0] < 0.28
    assert any("for timing only" in line for line in notices(forced.config))
