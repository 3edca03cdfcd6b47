"""Overlap, by the order of events: products are issued between a collective's launch and its wait."""

from collections import Counter

import pytest
from torch.utils.flop_counter import FlopCounterMode

from megatron.engine.passes import for_training
from megatron.parallel.mesh import Mesh
from megatron.tools.selfcheck.compare import CPU, DELTA_NET, LATENT, LLAMA, MAMBA, Case, build_engine, random_batches
from tests.parallel.events import record_step
from tests.parallel.exact import BOTH_SPLITS, CP, EP, ETP, PP, SPLITS, TP, heads

LAYERS = ("layers.0", "layers.1", "layers.2")
WIDE_MLP = "--ffn-hidden-size 70"  # wider than the vocabulary
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


def flights(pool, world, flags, micro_batches=1):
    """Each rank's."""
    return pool.run(record_step, Case(world, f"--num-layers 3 {flags}", micro_batches=micro_batches))


def of_layers(all_flights, layers=LAYERS):
    return [f for f in all_flights if f.launch.group in ("tp", "cp", "ep") and f.launch.unit in layers]


def hidden_by_another_slice(flight):
    return any(product.slice != flight.launch.slice for product in flight.under)


def passes(some):
    return Counter("backward" if flight.launch.backward else "forward" for flight in some)


@pytest.mark.parametrize("split", ["batch2", "batch3", "seq2", "seq3"])
@pytest.mark.parametrize(
    "flags",
    [f"{TP} 2", f"{TP} 2 {LLAMA} --no-fused-qkv --recompute-granularity selective", f"{EP} 2 --num-experts 5"],
)
def test_another_slice_computes_under_every_collective_of_every_layer(pool, flags, split):
    each_pass = 2 * len(LAYERS) * int(split[-1])
    for rank in flights(pool, 2, f"{flags} {SPLITS[split]}"):
        assert passes(of_layers(rank)) == {"forward": each_pass, "backward": each_pass}
        assert [flight.launch for flight in of_layers(rank) if not hidden_by_another_slice(flight)] == []


@pytest.mark.parametrize("split", BOTH_SPLITS)
@pytest.mark.parametrize(
    ("flags", "layers", "each_pass"),
    [
        (f"{TP} 2 {LATENT}", LAYERS, 12),
        (f"{TP} 2 --norm-placement both", LAYERS, 12),
        (f"{CP} 2 {LATENT}", LAYERS[1:], 8),
        (f"{TP} 2 {LLAMA} --qk-layernorm --qk-layernorm-scope projection", LAYERS, 18),
        (f"{TP} 2 {LLAMA} --mtp-num-layers 1", ["layers.3"], 8),
        (f"{TP} 2 {DELTA_NET} {MAMBA} --layer-mixers GCM", LAYERS, 14),  # Mamba's norm adds a sum
        (f"{CP} 2 {DELTA_NET} {MAMBA} --layer-mixers CGM", LAYERS[1:], 8),
    ],
)
def test_todays_layers_are_hidden_too(pool, flags, layers, each_pass, split):
    """The loss's two numbers a token, which are gathered, do not count."""
    for rank in flights(pool, 2, f"{flags} {BOTH_SPLITS[split]}"):
        found = [flight for flight in of_layers(rank, layers) if flight.launch.kind != "all_gather"]
        assert passes(found) == {"forward": each_pass, "backward": each_pass}
        # Only the sum of a shifted embedding lies under its own slice's matmul, which is that of the logits.
        own = [flight for flight in found if not hidden_by_another_slice(flight)]
        assert len(own) <= (2 if "--mtp" in flags else 0)
        assert all(any(product.sizes & {33, 34} for product in flight.under) for flight in own)


def test_slices_are_told_apart_by_their_sizes_too(pool):
    """The test above believes the link about whose turn it is. Here the slices have 21 and 18 tokens."""
    for flight in of_layers(flights(pool, 2, f"{TP} 2 {SPLITS['seq2']}")[0]):
        other = (18, 21)[flight.launch.slice]
        assert any(other in product.sizes for product in flight.under), flight.launch


@pytest.mark.parametrize("split", BOTH_SPLITS)
@pytest.mark.parametrize(
    ("world", "flags", "closing"),
    [
        (2, "", []),
        (2, WIDE_MLP, ["layers.2"]),
        (2, f"{WIDE_MLP} --sequence-parallel", ["layers.2"]),
        (2, f"{WIDE_MLP} --recompute-granularity selective", []),
        (4, f"{PP} 2", ["layers.1"]),
    ],
)
def test_a_last_product_that_no_head_hides_overlaps_its_own_collective(pool, world, flags, closing, split):
    """Rank 0's last slice, in 4 chunks of the 24 columns. In each pass, a chunk's product hides all but one."""
    rank = flights(pool, world, f"{TP} 2 {flags} {BOTH_SPLITS[split]}")[0]
    last_slice = [flight for flight in of_layers(rank) if flight.launch.slice == 1]
    whole = max(flight.launch.bytes for flight in last_slice)
    chunks = [flight for flight in last_slice if flight.launch.bytes == whole // 4]
    assert [flight.launch.unit for flight in chunks] == closing * 8
    hidden = [any(24 // 4 in product.sizes for product in flight.under) for flight in chunks]
    assert hidden == [True, True, True, False, False, True, True, True] * len(closing)


@pytest.mark.parametrize("split", BOTH_SPLITS)
@pytest.mark.parametrize("flags", [f"{EP} 2", f"{TP} 2 --sequence-parallel {EP} 2 {ETP} 1 {LLAMA}"])
def test_so_does_the_experts_last_product(pool, flags, split):
    flags = f"{flags} --num-experts 5 {WIDE_MLP} {BOTH_SPLITS[split]}"
    for rank in flights(pool, 2, flags):
        last = [f for f in of_layers(rank, ["layers.2"]) if (f.launch.group, f.launch.slice) == ("ep", 1)]
        hidden = [any(24 // 4 in product.sizes for product in flight.under) for flight in last[1:-1]]
        assert hidden == [True, True, True, False, False, True, True, True]
    pool.assert_exact(Case(2, flags, steps=2))


def test_without_slices_nothing_hides_the_forward_collectives(pool):
    forward = [f for f in of_layers(flights(pool, 2, f"{TP} 2 {SPLITS['none']}")[0]) if not f.launch.backward]
    assert [flight.under for flight in forward] == [[]] * 2 * len(LAYERS)


@pytest.mark.parametrize("split", BOTH_SPLITS)
@pytest.mark.parametrize(
    ("flags", "forward", "backward"),
    [
        (f"{CP} 2", 2, 2),
        (f"{TP} 2 --sequence-parallel", 4, 6),
        (f"{TP} 2 --activation-sharding hidden", 4, 6),
        (f"{TP} 2 --sequence-parallel {LATENT}", 4, 6),
        (f"{TP} 2 --sequence-parallel --norm-placement both", 4, 6),
    ],
)
def test_staggered_slices_hide_all_but_the_very_first_collective(pool, flags, forward, backward, split):
    """The second slice runs a turn behind, so it has no product to offer at the start of the first layer."""
    for rank in flights(pool, 2, f"{flags} {BOTH_SPLITS[split]}"):
        layers = of_layers(rank)
        assert passes(layers) == {"forward": 6 * forward, "backward": 6 * backward}
        bare = [flight for flight in layers if not flight.under]
        assert {(flight.launch.unit, flight.launch.slice) for flight in bare} <= {("layers.0", 0)}
        assert max(passes(bare).values(), default=0) <= 1
        # Under `hidden`, backward's second gather feeds a norm at once, and its own input gradient hides it.
        own = [flight.launch for flight in of_layers(rank, LAYERS[1:]) if not hidden_by_another_slice(flight)]
        assert [(each.kind, each.backward) for each in own] == ([("all_gather", True)] * 8 if "hidden" in flags else [])


@pytest.mark.parametrize(
    ("world", "flags", "total", "most_bare"),
    [
        (4, f"{TP} 2 {CP} 2", 16, 0),
        (4, f"{TP} 2 {CP} 2 --sequence-parallel", 28, 2),
        (4, f"{TP} 2 {EP} 2 --num-experts 5", 16, 0),
        (2, f"{TP} 2 {FULL}", 10, 1),
    ],
)
def test_how_much_of_a_layer_stays_exposed_when_features_combine(pool, world, flags, total, most_bare):
    middle = of_layers(flights(pool, world, flags)[0], ["layers.1"])
    assert len(middle) == total
    assert sum(not flight.under for flight in middle) <= most_bare


@pytest.mark.parametrize(
    ("flags", "skipped"),
    [
        (f"{TP} 2", 3),
        (f"{TP} 2 --recompute-num-layers 2", 2),
        (f"{TP} 2 --sequence-parallel", 3),
        (f"{EP} 2 --num-experts 5", 3),
        (f"{TP} 2 --norm-placement both", 0),
    ],
)
def test_a_rerun_skips_its_last_collective_unless_a_norm_reads_the_result(pool, flags, skipped):
    def forward(more):
        return sum(not f.launch.backward for f in of_layers(flights(pool, 2, f"{more} {SPLITS['none']}")[0]))

    stored = flags.replace("--recompute-num-layers 2", "")
    assert forward(f"{FULL} {flags}") == 2 * forward(stored) - skipped


def test_a_rerun_skips_its_last_matmul():
    def flops(flags):
        case = Case(1, f"--num-layers 3 --ffn-hidden-size 40 {flags}")
        engine = build_engine(case, Mesh(case.config, CPU, alone=True))
        with FlopCounterMode(display=False) as counter:
            engine.run(for_training(engine.builder, random_batches(case.config, 1), 0, 1))
        return counter.get_total_flops()

    tokens, hidden, attention_width = 3 * 13, 24, 32
    assert flops(FULL) - flops("") == 3 * 2 * tokens * hidden * (4 * attention_width + 40)


def test_unfused_projections_add_no_collective(pool):
    def launches(flags, axis):
        rank = flights(pool, 2, f"{flags} {heads(6, 3)}")[0]
        # A bucket's size depends on the padding between its parameters, so only activations' bytes are compared.
        return [(each.kind, each.group, each.bytes if each.group == axis else None) for each, _ in rank]

    for layout, axis in ((f"{TP} 2", "tp"), (f"{TP} 2 --sequence-parallel", "tp"), (f"{CP} 2", "cp")):
        assert launches(f"{layout} --no-fused-qkv --clip-qkv 1", axis) == launches(layout, axis)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_gradients_leave_during_backward(pool, stage):
    """Only the first layer's and the embedding's have no product left to hide them."""
    for rank in flights(pool, 2, f"--zero-stage {stage} --untie-embeddings-and-output-weights"):
        sums = [flight for flight in rank if flight.launch.group == "dp" and flight.launch.kind != "all_gather"]
        assert [bool(flight.under) for flight in sums] == [True, True, True, False, False]


@pytest.mark.parametrize("split", ["none", "seq3"])
def test_zero_3_gathers_a_layer_once_for_all_slices_and_ahead_of_its_use(pool, split):
    for rank in flights(pool, 2, f"--zero-stage 3 --untie-embeddings-and-output-weights {SPLITS[split]}"):
        gathers = [flight for flight in rank if flight.launch.kind == "all_gather"]
        # Five units, then in backward the two layers that were let go. The embedding has no product.
        assert [bool(flight.under) for flight in gathers] == [False, False, *[True] * 5]


@pytest.mark.parametrize("tied", ["", "--untie-embeddings-and-output-weights"])
def test_zero_3_waits_for_no_gather_between_micro_batches(pool, tied):
    for rank in flights(pool, 2, f"--zero-stage 3 {tied}", micro_batches=3):
        bare = [index for index, f in enumerate(f for f in rank if f.launch.kind == "all_gather") if not f.under]
        assert bare == [0, 1]


@pytest.mark.parametrize("sharding", ["sequence", "hidden"])
def test_kept_activations_are_not_gathered_again(pool, sharding):
    flags = f"{TP} 2 --activation-sharding {sharding} --keep-gathered-activations"
    assert passes(of_layers(flights(pool, 2, flags)[0])) == {"forward": 24, "backward": 24}
    pool.assert_exact(Case(2, flags, steps=1))


@pytest.mark.parametrize("split", BOTH_SPLITS)
@pytest.mark.parametrize(("ranks", "steps"), [(2, 1), (4, 2)])
def test_another_slice_computes_under_every_step_of_an_8_bit_sum(pool, ranks, steps, split):
    """The head's one matmul hides one step of the last sum, in each pass."""
    for rank in flights(pool, ranks, f"{TP} {ranks} --compress-activations int8 {BOTH_SPLITS[split]}"):
        layers = of_layers(rank)
        assert passes(layers) == {"forward": 12 * steps, "backward": 12 * steps}
        bare = [(f.launch.kind, f.launch.unit, f.launch.slice) for f in layers if not hidden_by_another_slice(f)]
        assert bare == [("all_gather", "layers.2", 1), ("all_to_all", "layers.2", 1)] * (steps - 1)


def test_a_pipeline_computes_while_it_sends(pool):
    for rank in flights(pool, 2, f"{PP} 2", micro_batches=4):
        sends = [flight for flight in rank if flight.launch.kind == "send"]
        assert len(sends) == 4
        assert all(flight.under for flight in sends[:-1])
