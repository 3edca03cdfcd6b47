"""LoRA on real ranks. The reference is the oracle on merged weights, and the chain rule from those to the factors."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron.config.layout import Layout
from megatron.engine.step import Engine, Recipe
from megatron.errors import UserError
from megatron.model import adapters
from megatron.model.block import Block
from megatron.parallel.shards import Shard
from megatron.planner.rank import RankPlan
from megatron.spec.adapters import is_factor
from megatron.spec.model import spec_of
from megatron.tools.selfcheck.compare import (
    DOCUMENTS,
    FAMILIES,
    LLAMA,
    LR,
    RATES,
    WEIGHT_DECAY,
    Case,
    Outcome,
    copies,
    errors,
    load_weights,
    random_batches,
    random_weights,
)
from megatron.tools.selfcheck.oracle import Oracle
from tests.parallel.events import Recorder
from tests.parallel.exact import CP, EP, ETP, PP, SPLITS, TOLERANCE, TP, assemble, assert_one_primary_copy, heads
from tests.parallel.test_any_combination import DRAWS, FIRST, draw

LORA = "--lora-rank 3 --lora-alpha 5"
MOE = "--num-experts 3 --moe-ffn-hidden-size 10 --moe-shared-expert-intermediate-size 6 --moe-shared-expert-gate"
BIASED = "--moe-router-enable-expert-bias --moe-router-score-function sigmoid"
HYBRID = """--num-layers 3 --layer-mixers GMC --linear-num-key-heads 2 --linear-num-value-heads 4
    --linear-key-head-dim 4 --linear-value-head-dim 6 --mamba-num-heads 4 --mamba-head-dim 4 --mamba-num-groups 2
    --mamba-state-dim 5"""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def weights_of(config):
    """The base and the factors. No B is zero, since that would hide the gradient of its A."""
    generator, factors = torch.Generator().manual_seed(0), {}
    for name, weight in spec_of(config).weights.items():
        if is_factor(name):
            factors[name] = (0.2 * torch.randn(weight.shape, generator=generator)).bfloat16().double()
    return random_weights(config), factors


def adapted_engine(case, mesh):
    engine, (base, factors) = Engine(case.config, mesh), weights_of(case.config)
    load_weights(engine, base | factors)
    return engine


def run_adapted(case, mesh):
    engine = adapted_engine(case, mesh)

    def batches(iteration):
        return random_batches(case.config, case.micro_batches, iteration, mesh.dp.rank, mesh.device)

    outcome = Outcome({"loss": engine.backward(batches(0), 0).item()}, {"gradient": copies(engine.gradients())})
    for iteration in range(1, case.steps + 1):
        outcome.numbers[f"loss of step {iteration}"] = engine.step(batches(iteration), iteration, RATES).loss
    outcome.shards["weight"] = copies(engine.state()["weight"])
    outcome.graphs = engine.graphs.failure or ("replayed" if engine.graphs.replays else "")
    mesh.release_graphs()
    return outcome


def run_merged(case):
    config, (base, factors) = case.config, weights_of(case.config)
    flags, dp = config.optimizer, Layout.of(config, case.world).dp
    leaves = [each.requires_grad_() for each in factors.values()]
    optimizer = torch.optim.AdamW(leaves, LR, (flags.adam_beta1, flags.adam_beta2), flags.adam_eps, WEIGHT_DECAY)

    def backward(iteration):
        stems = [name.removesuffix(".lora_a") for name in factors if name.endswith(".lora_a")]
        products = {f"{s}.weight": config.lora.scale * factors[f"{s}.lora_b"] @ factors[f"{s}.lora_a"] for s in stems}
        merged = {name: (value + products.get(name, 0)).detach() for name, value in base.items()}
        batches = [each for rank in range(dp) for each in random_batches(config, case.micro_batches, iteration, rank)]
        loss, gradients = Oracle(config.model, config.moe, flags, merged).backward(batches)
        optimizer.zero_grad()
        torch.autograd.backward([*products.values()], [gradients[name] for name in products])
        return loss

    def whole(tensors):
        return copies([Shard(name, tuple(each.shape), (0,) * each.dim(), each) for name, each in tensors.items()])

    outcome = Outcome({"loss": backward(0)}, {"gradient": whole({name: each.grad for name, each in factors.items()})})
    for iteration in range(1, case.steps + 1):
        outcome.numbers[f"loss of step {iteration}"] = backward(iteration)
        torch.nn.utils.clip_grad_norm_(leaves, flags.clip_grad)
        optimizer.step()
    outcome.shards["weight"] = whole(base | factors)
    return outcome


def assert_like_merged(case, outcomes, tolerance=TOLERANCE):
    expected = run_merged(case)
    for kind, wholes in expected.shards.items():
        assert_one_primary_copy(wholes, [shard for outcome in outcomes for shard in outcome.shards[kind]])
    for outcome in outcomes:
        assert {name: error for name, error in errors(outcome, expected).items() if error > tolerance} == {}


@pytest.mark.parametrize(
    ("world", "flags"),
    [
        (2, f"{TP} 2 {SPLITS['seq2']} {heads(6, 3)} --attention-output-gate --sequence-parallel {DOCUMENTS}"),
        (
            2,
            f"{TP} 2 {SPLITS['batch2']} {LLAMA} {MOE} {BIASED}",
        ),
        (2, f"{TP} 2 {FAMILIES['DeepSeek-V3']} --activation-sharding hidden --pair-micro-batches on"),
        (2, f"{EP} 2 {MOE} --zero-stage 3 --recompute-granularity selective"),
        (2, f"{EP} 2 {FAMILIES['DeepSeek-V3']} {MOE} --moe-layer-recompute --recompute-modules mla_up_proj"),
        (2, f"{PP} 2 --pipeline-schedule zero-bubble --lora-targets q,v_proj down"),
        (2, f"{TP} 2 {LLAMA} {HYBRID}"),
        slow(2, f"{CP} 2 {LLAMA} --zero-stage 1 --no-fused-qkv"),
        slow(2, "--zero-stage 2 --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"),
        slow(2, f"{PP} 2 --lora-targets layers.1.mlp"),  # the first stage trains nothing
        slow(2, f"{TP} 2 {EP} 2 {ETP} 1 {LLAMA} {MOE} --sequence-parallel"),
        (2, f"{ETP} 2 {LLAMA} {MOE} --lora-targets experts.up experts.down"),
    ],
    ids=lambda value: " ".join(str(value).split())[:90],
)
def test_loss_gradients_and_updates_are_one_process_s(pool, world, flags):
    case = Case(world, f"{LORA} {flags}", steps=2)
    assert_like_merged(case, pool.run(run_adapted, case))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST, FIRST + DRAWS))
def test_any_combination_with_adapters(pool, seed):
    drawn = draw(seed)
    case = replace(drawn, flags=f"{drawn.flags} {LORA}", steps=0)
    try:
        _ = drawn.config
    except UserError as refusal:
        pytest.skip(f"refused without adapters too: {str(refusal).splitlines()[0]}")
    assert_like_merged(case, pool.run(run_adapted, case))


def test_asking_for_q_and_v_leaves_k_alone():
    names = spec_of(Case(1, f"{LORA} --lora-targets q_proj v").config).weights
    assert {name.split(".", 2)[2] for name in names if is_factor(name)} == {
        f"attention.{stem}.lora_{factor}" for stem in "qv" for factor in "ab"
    }


@pytest.mark.parametrize("target", ["q router", "embedding", "qq v", "q_down", ","])
def test_a_target_that_names_no_projection_is_refused(target):
    with pytest.raises(UserError, match=r"--lora-targets .* This model has attention\.q, .*moe\.experts\.up"):
        spec_of(Case(1, f"{LORA} {MOE} --lora-targets {target}").config)


def slopes(case, mesh):
    """The loss, its gradients, and its slope along one direction by finite differences."""
    engine, (base, factors) = adapted_engine(case, mesh), weights_of(case.config)
    batches = random_batches(case.config, 1)
    loss, gradients, losses = engine.backward(batches, 0).item(), copies(engine.gradients()), []
    for step in (1e-6, -1e-6):
        load_weights(engine, base | {name: each + step * each.flip(0) for name, each in factors.items()})
        losses.append(engine.backward(batches, 0).item())
    return loss, gradients, (losses[0] - losses[1]) / 2e-6


def test_backward_uses_the_masks_of_forward(pool):
    case = Case(
        2, f"{LORA} --lora-dropout 0.3 {TP} 2 {SPLITS['seq2']} {LLAMA} {MOE} --moe-layer-freq 2 --sequence-parallel"
    )
    found = pool.run(slopes, case)
    gradients, factors = assemble([shard for _, shards, _ in found for shard in shards]), weights_of(case.config)[1]
    slope = sum((gradients[name] * each.flip(0)).sum().item() for name, each in factors.items())
    assert found[0][2] == pytest.approx(slope, rel=1e-6)


def first_loss(case, mesh):
    return adapted_engine(case, mesh).backward(random_batches(case.config, 1), 0).item()


def test_ranks_that_hold_one_input_draw_one_mask(pool):
    flags = f"{LORA} {LLAMA} {SPLITS['none']} --lora-targets q k v gate up"
    cut = pool.run(first_loss, Case(2, f"{flags} {TP} 2 --lora-dropout 0.3"))[0]
    whole, undropped = (pool.run(first_loss, Case(1, f"{flags} --lora-dropout {rate}"))[0] for rate in (0.3, 0))
    assert cut == pytest.approx(whole, rel=TOLERANCE) and whole != pytest.approx(undropped, rel=1e-4)


def masks_drawn(case, mesh):
    with mock.patch.object(adapters, "_drop", wraps=adapters._drop) as drop:
        engine = adapted_engine(case, mesh)
    batches = random_batches(case.config, 1)
    engine.evaluate(batches)
    in_evaluation = drop.call_count
    engine.backward(batches, 0)
    built = sum(isinstance(module, adapters.Factors) for module in engine.model.modules())
    return in_evaluation, len({call.args[1] for call in drop.call_args_list}), built


@pytest.mark.parametrize("model", [f"{FAMILIES['DeepSeek-V3']} {MOE}", f"{LLAMA} {HYBRID}"], ids=["latent", "hybrid"])
def test_every_adapter_has_a_mask_of_its_own_in_training_only(pool, model):
    ((in_evaluation, masks, built),) = pool.run(masks_drawn, Case(1, f"{LORA} --lora-dropout 0.3 {model}"))
    assert in_evaluation == 0 and masks == built > 0


def events(case, mesh):
    """The collectives of the layers' passes, and how many of them cover no matmul."""
    engine = Engine(case.config, mesh)
    with Recorder(mesh.link, None) as recorder:
        engine.backward(random_batches(case.config, 1), 0)
    flights = [
        each for each in recorder.flights if each.launch.slice is not None and "layers" in (each.launch.unit or "")
    ]
    return Counter(each.launch.kind for each in flights), sum(not each.under for each in flights)


def test_adapters_add_no_collective_and_hide_as_many(pool):
    flags = f"{TP} 2 {LLAMA} {SPLITS['batch2']} --sequence-parallel"
    (plain, bare), (adapted, bare_adapted) = (pool.run(events, Case(2, f"{flags} {more}"))[0] for more in ("", LORA))
    assert plain == adapted and plain.total() >= 32
    assert bare_adapted <= bare + 1  # the first layer's last, since no gradient goes on to the embedding


class Frozen(Block):
    def __init__(self, builder, layer):
        super().__init__(builder, layer)
        self.requires_grad_(False)


class Scaled(Block):
    def __init__(self, builder, layer):
        super().__init__(builder, layer)
        self.factor = torch.nn.Parameter(torch.ones(()))

    def forward(self, x, context):
        return self.factor * (yield from super().forward(x, context))


class Unfrozen(Block):
    def __init__(self, builder, layer):
        super().__init__(builder, layer)
        self.mlp_norm.requires_grad_(True)


def trained_and_flops(case, mesh, block):
    engine = Engine(case.config, mesh, Recipe(block))
    in_place = {torch.ops.aten.addmm_: lambda into, a, b, **_: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        engine.backward(random_batches(case.config, 1), 0)
    assert {shard.name for shard in engine.state()["exp_avg"]} == {shard.name for shard in engine.gradients()}
    return {shard.name for shard in engine.gradients()}, counter.get_total_flops()


def test_a_user_s_frozen_weights_have_no_state_and_no_gradient_matmul(pool):
    case = Case(1, LLAMA)
    (_, every), (trained, fewer) = (pool.run(trained_and_flops, case, block)[0] for block in (Block, Frozen))
    matrices = sum(
        each.shape[0] * each.shape[1] for each in spec_of(case.config).weights.values() if each.role == "matrix"
    )
    assert trained == {"embedding.weight", "final_norm.weight", "output.weight"}
    assert every - fewer == 2 * matrices * 3 * 13


def refusal(case, mesh):
    with pytest.raises(UserError, match=r"unfreezes layers\.0\.mlp_norm\.weight"):
        Engine(case.config, mesh, Recipe(Unfrozen))


def test_a_user_s_own_parameters_train_beside_the_adapters(pool):
    case = Case(1, f"{LLAMA} {LORA} --lora-dropout 0.1")
    ((trained, _),) = pool.run(trained_and_flops, case, Scaled)
    assert trained == {*filter(is_factor, spec_of(case.config).weights), "layers.0.factor", "layers.1.factor"}
    pool.run(refusal, case)


def held_bytes(case, mesh):
    engine = Engine(case.config, mesh)
    kept = [shard.tensor for shards in engine.state().values() for shard in shards]
    kept += [each for bucket in engine.store.every_bucket for each in (bucket.weights, bucket.grad_shard)]
    frozen = [each for each in engine.model.parameters() if not each.requires_grad]
    assert frozen and all(each.grad is None for each in frozen)
    assert all(each.master.dtype == torch.bfloat16 for each in engine.store.every_bucket if each.frozen)
    return sum({id(each.untyped_storage()): each.untyped_storage().nbytes() for each in kept}.values())


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_a_frozen_weight_costs_two_bytes_as_planned(pool, stage):
    case = Case(
        2, f"--lora-rank 1 {LLAMA} --ffn-hidden-size 256 --hidden-size 256 --zero-stage {stage}", precision="--bf16"
    )
    (plan,) = RankPlan.all_of(case.config, Layout.of(case.config, 2))
    counts = Counter()
    for weight in spec_of(case.config).weights.values():
        counts[weight.frozen] += torch.Size(weight.shape).numel()
    assert (
        pool.run(held_bytes, case)[0]
        == sum(plan.state)
        < (1.01 if stage == 3 else 2.01) * counts[True] + 20 * counts[False]
    )
