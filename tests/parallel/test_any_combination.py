"""Random models on random layouts of up to 8 ranks: each is refused at start-up, or exact and free of deadlock.

MEGATRON_DRAWS=300 MEGATRON_FIRST_DRAW=1000 pytest tests/parallel/test_any_combination.py -rs

A draw's number is its seed, so `-k 'test_draw[17]'` repeats it. Refused draws are skipped, with the reason.
"""

import itertools
import math
import os
import random
from dataclasses import replace

import pytest

from megatron.errors import UserError
from megatron.tools.selfcheck.compare import DOCUMENTS, LATENT, YARN, Case, errors, run_engine, run_oracle
from megatron.tools.selfcheck.results import LIMITS
from tests.fused.test_steps import run as run_interpreted
from tests.parallel.exact import CP, EP, ETP, PP, TP, assert_match, heads
from tests.parallel.replay import Operation, replay

DRAWS, FIRST = int(os.environ.get("MEGATRON_DRAWS", 8)), int(os.environ.get("MEGATRON_FIRST_DRAW", 0))
MESHES = [sizes for sizes in itertools.product(range(1, 9), repeat=4) if math.prod(sizes) <= 8]


def draw(seed):
    rng = random.Random(seed)

    def one(*choices):
        return rng.choice(choices)

    def maybe(flags, chance=0.25):
        return flags if rng.random() < chance else ""

    # Axes of 2 and 3 are where combinations meet, so they are drawn more often than one long axis.
    ((tp, cp, pp, dp),) = rng.choices(MESHES, [1 / max(sizes) ** 2 for sizes in MESHES])
    kv, zero = one(1, 2, 3, 4), one(0, 0, 1, 2, 3, 3)
    chunks = one(1, 1, 2) if pp > 1 else 1
    latent, norm, placement = rng.random() < 0.25, one("LayerNorm", "RMSNorm"), one("pre", "pre", "post", "both")
    positions = "rope" if latent else one("rope", "rope", "yarn", "longrope", "learned_absolute", "none")
    optimizer = one("adam", "adam", "sgd", "muon", "muon")
    activation = one("", "--squared-relu", "--swiglu", "--geglu", "--quick-geglu")
    layers, depths = pp * chunks + one(0, 1, 2), one(0, 0, 0, 0, 1, 2)
    if positions == "learned_absolute":
        depths = 0
    flags = [
        f"{TP} {tp} {CP} {cp} {PP} {pp} --zero-stage {zero}",
        f"--num-layers {layers} --hidden-size {one(12, 17)}",
        heads(kv * one(1, 2, 3), None if latent else kv),
        f"--seq-length {one(3, 8, 11)} --micro-batch-size {one(1, 2, 2, 3, 3)} --ffn-hidden-size {one(8, 13)}",
        f"--position-embedding-type {positions} --normalization {norm} --norm-placement {placement} {activation}",
        one("", "--disable-bias-linear", "--disable-bias-linear" if latent else "--disable-bias-linear --add-qkv-bias"),
        maybe("--untie-embeddings-and-output-weights", 0.5),
        maybe("--qk-layernorm"),
        maybe("--no-fused-qkv"),
        maybe(f"--window-size 3,0 {maybe('--window-attn-skip-freq 2', 0.7)}", 0.4),
        maybe("--window-rotary-base 30", 0.5),
        maybe("--no-window-rope-scaling", 0.5),
        f"{YARN} --heed-rope-flags --original-max-position-embeddings 9 --mscale-all-dim {one(0, 0.7)}",
        "--longrope-short-factor 1 1.1 1.3 2 --longrope-long-factor 1.5 2 3 7",
        maybe(f"--softmax-type {one('off-by-one', 'learnable')}"),
        maybe("--glu-linear-offset 1 --activation-func-clamp-value 1" if "glu" in activation else "", 0.5),
        *(maybe(f"--{name}-multiplier 0.6", 0.15) for name in ("embedding", "residual", "attention", "logits")),
        f"--mtp-num-layers {depths}",
        maybe(DOCUMENTS, 0.4),
        maybe("--apply-layernorm-1p", 0.15),
        maybe("--apply-residual-connection-post-layernorm" if placement != "post" else "", 0.15),
        maybe("--calculate-per-token-loss"),
        maybe("--logits-chunk-size 100"),
        f"--optimizer {optimizer}",
        f"{maybe('--muon-nesterov', 0.5)} {maybe('--muon-no-split-qkv')}",
        f"--input-split-dim {one('none', 'batch', 'batch', 'seq', 'seq')} --input-split-count {one(2, 2, 3, 4)}",
        maybe(f"--weight-split-count {one(2, 3)}"),
        f"--activation-sharding {one('none', 'sequence', 'hidden')}",
        one(
            "",
            "--recompute-granularity selective",
            f"--recompute-granularity full --recompute-method uniform --recompute-num-layers {one(1, 2)}",
            f"--recompute-granularity full --recompute-method block --recompute-num-layers {one(1, 2)}",
        ),
    ]
    if latent:
        flags.append(f"{LATENT} --q-lora-rank {one(0, 7)} --v-head-dim {one(7, 12)} --rope-type {one('rope', 'yarn')}")
    else:
        flags += [maybe("--clip-qkv 1"), maybe("--attention-output-gate"), maybe("--no-rope-freq 2")]
        flags.append(maybe("--qk-layernorm --qk-layernorm-scope projection" if norm == "RMSNorm" else "", 0.4))
    if pp > 1 and rng.random() < 0.3:
        middle = "".join(rng.sample("t" * layers + "|" * (pp * chunks - 1), layers + pp * chunks - 1))
        flags.append(f"--pipeline-model-parallel-layout E{middle}{'m' * depths}L")
    elif pp > 1:
        flags.append(f"--num-virtual-stages-per-pipeline-rank {chunks}")
        flags += [maybe(f"--account-for-{end}-in-pipeline-split") for end in ("embedding", "loss")]
        flags.append(maybe(f"--decoder-{one('first', 'last')}-pipeline-num-layers {one(1, 2)}"))
    ep, etp = 1, tp
    if rng.random() < 0.5:
        etp = one(tp, 1, 1, one(*divisors(tp * cp * dp)))
        ep = one(*divisors(tp * cp * dp // etp), tp * cp * dp // etp)
        flags += [
            f"--num-experts {max(ep, one(3, 4, 5))} --moe-layer-freq {one(1, 1, 2)} --moe-aux-loss-coeff 0.1",
            f"{EP} {ep} {ETP} {etp} --moe-router-load-balancing-type {one('aux_loss', 'seq_aux_loss')}",
            one(
                "",
                "--moe-router-pre-softmax --moe-router-topk 1",
                "--moe-router-score-function sigmoid",
                "--moe-router-score-function sigmoid --moe-router-enable-expert-bias",
            ),
            maybe("--moe-z-loss-coeff 0.05"),
            maybe("--moe-expert-capacity-factor 0.8"),
            maybe(f"--moe-shared-expert-intermediate-size 9 {maybe('--moe-shared-expert-gate', 0.5)}", 0.4),
            one("", "--moe-router-bias", "--no-moe-router-bias"),
            maybe(
                "--num-experts 6 --moe-router-num-groups 3 --moe-router-group-topk 2 --moe-router-group-score-topk 2"
            ),
        ]
    if zero:
        flags.append(maybe(f"--fsdp-size {one(*divisors(tp * cp * dp // (etp * ep)))}", 0.5))
    if zero == 3:
        flags.append(maybe(f"--attention-weight-sharding {one('ep', 'fsdp', 'both', 'none')}", 0.5))
    steps = one(1, 2) if optimizer == "muon" else one(0, 0, 1)
    return Case(tp * cp * pp * dp, " ".join(flags), steps=steps, micro_batches=one(1, 2, 2, 3, 4), seed=seed)


def divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


def run_and_log(case, mesh):
    log = []

    def note(event, launch):
        if event != "launch":
            return
        kind, ranks = launch.kind, launch.ranks
        if kind in ("send", "receive"):
            (peer,) = set(ranks) - {mesh.rank}
            kind, ranks = "send", (mesh.rank, peer) if kind == "send" else (peer, mesh.rank)
        log.append([Operation(launch.group, kind, ranks)])

    mesh.link.observers.append(note)
    return run_engine(case, mesh), log, mesh.link.unfinished


@pytest.mark.parametrize("seed", sorted(range(FIRST, FIRST + DRAWS), key=lambda seed: draw(seed).world))
def test_draw(pool, seed):
    case = draw(seed)
    try:
        _ = case.config
    except UserError as refusal:
        pytest.skip(f"refused: {str(refusal).splitlines()[0]}")
    outcomes, logs, unfinished = zip(*pool.run(run_and_log, case))
    assert_match(case, outcomes)
    assert unfinished == (0,) * case.world
    assert all(logs) or case.world == 1
    replay(logs)


def fused_draw(seed):
    """The same draw with the fused kernels, which have no float64 form. Skips the test if it is refused."""
    case = draw(seed)
    case = replace(case, flags=f"{case.flags} --fused-kernels on", precision="", steps=0, micro_batches=1)
    try:
        _ = case.config
    except UserError as refusal:
        pytest.skip(f"refused: {str(refusal).splitlines()[0]}")
    return case


def assert_near_one_process(case, outcomes):
    expected = run_oracle(case)
    assert max(error for outcome in outcomes for error in errors(outcome, expected).values()) < LIMITS["fp32"], case


@pytest.mark.parametrize(
    "seed", [28, *(pytest.param(each, marks=pytest.mark.slow) for each in range(FIRST, FIRST + DRAWS))]
)
def test_fused_draw(pool, seed):
    """Triton's interpreter is slow, so the default suite has one small draw. tests/gpu runs more."""
    case = fused_draw(seed)
    outcomes, launches = zip(*pool.run(run_interpreted, case))
    assert any(launches)
    assert_near_one_process(case, outcomes)


def test_most_draws_are_accepted():
    """Or the test above could pass by skipping."""
    refused = 0
    for seed in range(50):
        try:
            _ = draw(seed).config
        except UserError:
            refused += 1
    assert refused < 20


A, B = (Operation(group, "all_reduce", (0, 1)) for group in "ab")
THERE, BACK = Operation("pp", "send", (0, 1)), Operation("pp", "send", (1, 0))


@pytest.mark.parametrize(
    "logs",
    [
        pytest.param([[[A], [B]], [[B], [A]]], id="two groups in opposite orders"),
        pytest.param([[[THERE], [BACK]], [[BACK], [THERE]]], id="both send, then both receive"),
        pytest.param([[[A], [A]], [[A]]], id="one rank launches one more"),
        pytest.param([[[A]], [[A._replace(kind="all_gather")]]], id="different collectives meet"),
    ],
)
def test_the_replay_catches_a_deadlock(logs):
    with pytest.raises(AssertionError, match="deadlock"):
        replay(logs)


def test_the_replay_lets_opposing_transfers_pass_in_one_batch():
    replay([[[A], [THERE, BACK], [B]], [[A], [BACK, THERE], [B]]])


def test_the_replay_catches_two_swapped_launches_in_a_real_log(pool):
    logs = [log for _, log, _ in pool.run(run_and_log, Case(4, f"{TP} 2 {PP} 2"))]
    replay(logs)
    first = logs[0]
    index = next(i for i in range(len(first)) if first[i][0].kind == "send" and first[i + 1][0].kind != "send")
    receive = next(i for i in range(index + 1, len(first)) if first[i][0].ranks == first[index][0].ranks[::-1])
    first[index], first[receive] = first[receive], first[index]  # waits for a gradient before sending the activations
    with pytest.raises(AssertionError, match="deadlock"):
        replay(logs)
