"""The predicted step against recorded runs and the real pipeline schedule, and the advice that follows from it."""

import json
import math
import re
import time
from collections import deque
from dataclasses import replace
from random import Random

import pytest

from benchmarks import recorded
from benchmarks.gpu_parts.jobs import LLAMA_8B, QWEN_MOE_SHORT, TP
from megatron.config.fit import USABLE
from megatron.config.layout import Layout
from megatron.errors import UserError
from megatron.planner.advice import WITH_EXPERTS
from megatron.planner.cluster import Cluster
from megatron.planner.rank import RankPlan
from megatron.planner.rounds import RoundTime, idle_share, step_seconds
from megatron.planner.work import work_of
from megatron.spec.experts import with_margin
from megatron.spec.model import flops_per_token
from megatron.spec.program import Schedule, rounds_of, sources
from megatron.trainer.dry_run import dry_run
from megatron.trainer.main import train
from tests.config.jobs import job, without

PP, EP = "--pipeline-model-parallel-size", "--expert-model-parallel-size"
LLAMA_8B += " --attention-dropout 0 --hidden-dropout 0 --global-batch-size 64 --world-size 8"
LLAMA_70B = f"""{LLAMA_8B} --num-layers 80 --hidden-size 8192 --num-attention-heads 64 --ffn-hidden-size 28672
    {TP} 8 --sequence-parallel --global-batch-size 512 --world-size 512"""
QWEN_235B = f"""{QWEN_MOE_SHORT} --num-layers 94 --hidden-size 4096 --num-attention-heads 64 --moe-ffn-hidden-size 1536
    --padded-vocab-size 151936 --attention-dropout 0 --hidden-dropout 0 --micro-batch-size 1"""


@pytest.fixture
def plan(capsys, tmp_path):
    def run(flags):
        """What --plan-file holds, and under "text" what is printed."""
        dry_run(job(f"{flags} --dry-run --plan-file {tmp_path / 'plan.json'}"))
        return json.loads((tmp_path / "plan.json").read_text()) | {"text": capsys.readouterr().out}

    return run


def size(layout, axis):
    return int(re.search(rf"--{axis}-\S*size (\d+)", layout["flags"])[1])


def test_runs_on_an_h100_are_predicted_within_15_percent():
    runs = [*recorded.fitted(), *recorded.held_out()]
    assert len(runs) > 50 and {run.name: run.error for run in runs if abs(run.error) > 0.15} == {}


def test_the_range_that_a_plan_gives_for_experts_holds_the_published_runs(plan):
    for run in recorded.with_experts():
        least, most = WITH_EXPERTS["FP8" if "FP8" in run.name else "half precision"]
        assert least <= run.measured / run.predicted <= most, run
    found = plan(f"{QWEN_MOE_SHORT} --global-batch-size 256")
    shown = re.search(r"expect ([\d.]+) s to ([\d.]+) s a step", found["text"]).groups()
    assert [float(each) / found["step_time_s"] for each in shown] == pytest.approx([0.8, 1.5], rel=0.01)


def played(schedule, count, seconds, hop):
    """Returns the end of the trainer's own program, every round of it."""
    ends, clocks = {}, [0.0] * schedule.ranks
    queues = [deque(rounds_of(schedule, rank, count)) for rank in range(schedule.ranks)]
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue and all(each in ends for each in sources(queue[0], len(schedule.units))):
                current = queue.popleft()
                arrivals = [ends[each] + hop for each in sources(current, len(schedule.units))]
                clocks[rank] = max([clocks[rank], *arrivals]) + seconds(rank, current)
                ends |= {task.name: clocks[rank] for task in current.tasks}
    return max(clocks)


@pytest.mark.parametrize("seed", range(30))
def test_a_long_step_goes_at_the_pace_of_its_first_micro_batches(seed):
    random = Random(seed)
    ranks, paired = random.choice((1, 2, 3, 4)), random.random() < 0.3
    chunks = random.choice((1, 1, 2, 3)) if ranks > 1 else 1
    postponed = (0, *[1] * (ranks - 1)) if ranks > 1 == chunks and random.random() < 0.5 else ()
    schedule, count = Schedule((1,) * ranks * chunks, ranks, 0, paired, postponed), random.randrange(1, 90)
    busy, hop = [random.uniform(1, 1.3) for _ in range(ranks)], random.choice((0, 0.3))

    def seconds(rank, current):
        return busy[rank] * sum(2 - task.postponed if task.kind == "backward" else 1 for task in current.tasks)

    predicted = step_seconds(schedule, count, lambda *both: RoundTime(seconds(*both)), hop).seconds
    assert predicted == pytest.approx(played(schedule, count, seconds, hop), rel=0.03)


@pytest.mark.parametrize(("chunks", "postponed", "idle"), [(1, 0, 3 * 3), (4, 0, 3 * 3 / 4), (1, 1, 3)])
def test_the_bubble_is_the_published_one(chunks, postponed, idle):
    """At PP 4: (p - 1)(F + B + W) / v, and for ZB-H1 (p - 1)(F + B - W)."""
    schedule = Schedule((1,) * 4 * chunks, 4, postponed=(postponed,) * 4)
    assert idle_share(schedule, 32) == pytest.approx(idle / (idle + 3 * 32))


def test_the_printed_rates_follow_from_the_step(plan):
    found = plan(f"{LLAMA_8B} {TP} 2 --sequence-parallel --zero-stage 1 --train-iters 100000")
    rate, mfu, days = re.search(
        r"([\d,]+) tokens/s, MFU ([\d.]+)%; the run takes ([\d.]+) days", found["text"]
    ).groups()
    step, flops = found["step_time_s"], 6 * 7.505e9 + 12 * 32 * 4096 * 8192  # the embedding is no matmul
    assert (sum(found["parts_s"].values()), found["layouts"]) == (pytest.approx(step), [])
    assert float(rate.replace(",", "")) == pytest.approx(64 * 8192 / step, abs=1)
    assert float(mfu) == pytest.approx(100 * 64 * 8192 * flops / step / 8 / 989e12, abs=0.1)
    assert float(days) == pytest.approx(step * 100000 / 86400, rel=0.01)


def test_experts_in_graphs_send_their_padding_and_never_stall(plan):
    flags = f"{QWEN_MOE_SHORT} {EP} 16 --world-size 16 --global-batch-size 64 --input-split-dim none"
    eager, replayed = (plan(f"{flags} --cuda-graphs {choice}") for choice in ("off", "on"))
    sent = [float(re.search(r"EP ([\d.]+) GiB", each["text"])[1]) for each in (eager, replayed)]
    rows = 8192 * (1 - math.comb(120, 8) / math.comb(128, 8))  # the tokens that choose any of a rank's eight experts
    assert sent[1] / sent[0] == pytest.approx(with_margin(rows) / rows, rel=0.005)
    assert "host" in eager["parts_s"] and "host" not in replayed["parts_s"]


def test_auto_pairs_where_that_is_faster(plan):
    flags = f"{QWEN_MOE_SHORT} {EP} 16 --world-size 16 --global-batch-size 1024"
    auto, on, off = (plan(f"{flags} --pair-micro-batches {choice}") for choice in ("auto", "on", "off"))
    assert auto["step_time_s"] == on["step_time_s"] < 0.85 * off["step_time_s"]
    assert ", paired;" in auto["text"] and "paired" not in off["text"]


def test_the_plan_says_which_stages_pair_and_what_zero_bubble_postpones(plan):
    flags = f"{LLAMA_8B} {TP} 2 {PP} 4 --sequence-parallel --global-batch-size 8"
    assert "only the last stage pairs" in plan(f"{flags} --pair-micro-batches on")["text"]
    interleaved = plan(f"{flags} --pair-micro-batches on --num-virtual-stages-per-pipeline-rank 2")
    assert "each forward pass runs under" in interleaved["text"]
    plain, late = (plan(f"{flags} --pair-micro-batches off --pipeline-schedule {it}") for it in ("1f1b", "zero-bubble"))
    assert re.search(r"by PP rank: 0 of 9 \| [1-8] of 8 \| [1-8] of 8 \| [1-9] of 9", late["text"])
    assert late["parts_s"]["pipeline"] < plain["parts_s"]["pipeline"] and late["peak_bytes"] <= plain["peak_bytes"]


def test_the_search_takes_pairs_on_a_slow_link_and_zero_bubble_where_sends_are_dear(plan):
    small = f"{LLAMA_8B} --num-layers 4 --padded-vocab-size 1024 --world-size 2 --intra-node-bandwidth 3"
    offered = [each["flags"] for each in plan(f"{small} --global-batch-size 4 --gpu-memory 80")["layouts"]]
    assert f"{PP} 2" in offered[0] and "--pipeline-schedule zero-bubble" in offered[0]
    offered = [each["flags"] for each in plan(f"{small} --intra-node-bandwidth 20 --gpu-memory 80")["layouts"]]
    assert any(f"{TP} 2" in each and "--pair-micro-batches on" in each for each in offered)


@pytest.mark.parametrize(("gpu", "verdict"), [("H100", "fits a GPU's 79.6"), ("L40S", "does not fit a GPU's 45")])
def test_a_job_that_does_not_fit_gets_layouts_that_do_with_no_further_flag(plan, gpu, verdict):
    found = plan(f"{LLAMA_8B} --num-layers 8 --world-size 2 --gpu {gpu}")
    assert f"the job {verdict} GiB" in found["text"] and bool(found["layouts"]) == (gpu == "L40S")
    assert all(each["peak_bytes"] <= USABLE * 45 * 2**30 for each in found["layouts"])


def test_a_dry_run_that_no_layout_fits_says_so_and_ends_well(plan):
    found = plan(f"{LLAMA_8B} --world-size 1 --gpu 4090")
    assert "No layout on 1 ranks fits 90% of 24 GiB" in found["text"] and found["layouts"] == []


def test_the_search_recomputes_no_more_layers_than_it_must(plan):
    flags = f"{LLAMA_8B} --seq-length 65536 --max-position-embeddings 65536 --world-size 1 --global-batch-size 2"
    every_layer = plan(f"{flags} --recompute-granularity full --keep-attention-output --gpu B300")["peak_bytes"]
    room = every_layer + 14 * 2**30  # too little for any choice of modules
    first, *_ = plan(f"{flags} --gpu-memory {room / USABLE / 2**30} --host-memory 0")["layouts"]
    layers = int(re.search(r"--recompute-method block --recompute-num-layers (\d+)", first["flags"])[1])
    fewer = f"{flags} {first['flags']} --recompute-num-layers {layers - 1} --gpu B300"
    assert "--keep-attention-output" in first["flags"] and first["peak_bytes"] <= room < plan(fewer)["peak_bytes"]


@pytest.mark.parametrize(
    ("flags", "offered"),
    [
        ("--seq-length 65536 --gpu-memory 105 --host-memory 0", "--recompute-modules"),
        ("--seq-length 65536 --gpu-memory 105 --recompute-activations --recompute-modules mlp", "--cpu-offloading-num"),
        ("--seq-length 4096 --gpu-memory 40 --host-memory 30", "--optimizer-offload-fraction"),
    ],
)
def test_the_search_recomputes_modules_and_offloads_within_the_hosts_memory(plan, flags, offered):
    flags = f"{LLAMA_8B} --max-position-embeddings 65536 --num-layers 8 --world-size 1 --global-batch-size 2 {flags}"
    first, *_ = plan(flags)["layouts"]
    run = job(flags + " --dry-run").run
    assert offered in first["flags"] and first["peak_bytes"] <= USABLE * run.gpu_memory * 2**30
    assert first["host_bytes"] <= USABLE * (run.host_memory if "--host" in flags else 2 * run.gpu_memory) * 2**30
    again = plan(" ".join([*without(flags.split(), *first["drop"]), first["flags"]]))
    assert [again[key] for key in ("peak_bytes", "host_bytes")] == [first["peak_bytes"], first["host_bytes"]]


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("--eod-mask-loss", "labels are masked"),
        ("--eod-mask-loss --calculate-per-token-loss", None),
        ("--num-experts 2 --moe-aux-loss-coeff 0.01 --calculate-per-token-loss", "balancing loss"),
    ],
)
def test_a_micro_batch_that_changes_what_is_learned_is_marked_and_another_layout_offered(plan, more, said):
    found = plan(f"{LLAMA_8B} --num-layers 2 --seq-length 256 --world-size 1 --gpu-memory 80 {more}")
    first, *others = found["layouts"]
    assert size(first, "micro") > 1 and ("changes what is learned" in found["text"]) == bool(said)
    if said:
        assert said in first["changes_result"]
        assert [(size(each, "micro"), each["changes_result"]) for each in others] == [(1, None)]


def test_eight_bits_are_offered_only_where_the_link_decides(plan):
    flags, rounded = f"{LLAMA_8B} {TP} 8", "--compress-activations int8"
    assert "--compress" not in plan(f"{flags} --intra-node-bandwidth 900")["text"]
    exact, coded = (plan(f"{flags} --intra-node-bandwidth 20 {more}") for more in ("", rounded))
    gain = exact["step_time_s"] / coded["step_time_s"]
    assert 1.5 < gain < 2 and re.search(f"with {rounded}, .* {gain:.2f} times as fast", exact["text"])
    assert "times as fast" not in coded["text"]


def test_the_plan_shows_what_each_flag_saves_and_costs(plan):
    def figures(more):
        text = plan(f"{LLAMA_8B} {TP} 2 --sequence-parallel {more}")["text"]
        found = re.findall(r"(TP|DP|activations|ZeRO buffers) +([\d.]+) ([MG])iB", text)
        return {name: float(value) * 2 ** (30 if unit == "G" else 20) for name, value, unit in found}, text

    layer, stream = 218e6 / 2, 2 * 8192 * 4096  # weights on a rank; bytes
    (plain, _), (kept, text) = figures("--zero-stage 2"), figures("--zero-stage 2 --keep-gathered-activations")
    assert "gathers kept" in text and kept["TP"] == pytest.approx(0.8 * plain["TP"], rel=0.01)
    assert kept["activations"] - plain["activations"] == pytest.approx(2 * 32 * stream / 2, rel=0.05)

    prefetching, text = figures("--zero-stage 3")
    more = sum(prefetching[name] - plain[name] for name in ("activations", "ZeRO buffers"))
    assert "prefetched" in text and more >= 2 * 2 * layer  # the layer in use and the next, in bf16

    coded, text = figures("--zero-stage 2 --compress-activations int8 --compress-gradients int8")
    assert "in 8 bits" in text and 0.5 < coded["TP"] / plain["TP"] < 0.53 and 0.25 < coded["DP"] / plain["DP"] < 0.3


@pytest.mark.parametrize(
    ("flags", "gib"),
    [
        (f"{LLAMA_8B} --use-torch-fsdp2 --recompute-activations", 40),
        (f"{QWEN_MOE_SHORT} --num-experts 4 --moe-router-topk 2 --global-batch-size 16 --world-size 4", 3),
    ],
    ids=["dense", "experts"],
)
def test_listed_layouts_fit_come_fastest_first_and_are_what_their_flags_give(plan, flags, gib):
    found = plan(f"{flags} --gpu-memory {gib}")
    layouts, times = found["layouts"], [each["step_time_s"] for each in found["layouts"]]
    assert len(layouts) > 3 and times == sorted(times) and f"The first is: {layouts[0]['flags']}\n" in found["text"]
    for each in layouts:
        again = plan(" ".join([*without(flags.split(), *each["drop"]), each["flags"]]))
        assert again["step_time_s"] == pytest.approx(each["step_time_s"])
        assert again["peak_bytes"] == each["peak_bytes"] <= USABLE * gib * 2**30
    if "--num-experts" in flags:
        assert {size(each, "expert-tensor") == size(each, "tensor") for each in layouts} == {True, False}


@pytest.mark.parametrize(
    "recompute",
    [
        "--checkpoint-activations",
        "--recompute-granularity full",
        "--recompute-granularity full --recompute-method block",
    ],
)
def test_advice_keeps_the_recompute_that_its_peak_needs(plan, recompute):
    flags = f"{LLAMA_8B} --seq-length 32768 --max-position-embeddings 32768 {recompute}"
    first, *_ = plan(f"{flags} --gpu-memory 23 --host-memory 0")["layouts"]
    assert "--recompute-granularity full" in first["flags"] and set(first["drop"]) <= set(flags.split())
    again = plan(" ".join([*without(flags.split(), *first["drop"]), first["flags"]]))
    assert again["peak_bytes"] == first["peak_bytes"]


def test_advice_to_drop_megatron_fsdp_keeps_the_16_bit_gradients_that_its_peak_needs(plan):
    flags = f"{LLAMA_8B} --use-megatron-fsdp --megatron-fsdp-main-grads-dtype bf16 --gpu L40S"
    offered = next(each for each in plan(flags)["layouts"] if "--use-megatron-fsdp" in each["drop"])
    again = plan(" ".join([*without(flags.split(), *offered["drop"]), offered["flags"]]))
    assert again["peak_bytes"] == offered["peak_bytes"]


def test_a_plan_file_replaces_no_link_folder_or_cluster_file(tmp_path):
    cluster, link, flags = tmp_path / "cluster.json", tmp_path / "link", "--dry-run --plan-file"
    cluster.write_text(text := Cluster.of_gpus("L40S").text)
    link.symlink_to(tmp_path / "target")
    dry_run(job(f"{flags} {link}"))
    assert link.is_symlink() and json.loads((tmp_path / "target").read_text())["step_time_s"] > 0
    for more, words in ((".", "Cannot write --plan-file"), (f"{cluster} --cluster-file {cluster}", "would overwrite")):
        with pytest.raises(UserError, match=words):
            dry_run(job(f"{flags} {more}"))
    assert cluster.read_text() == text


def test_an_impossible_expert_layout_is_refused_with_the_memory_of_the_nearest(tmp_path):
    flags = f"{QWEN_235B} --world-size 64 --global-batch-size 64 --expert-model-parallel-size 24 --lr 1 --train-iters 1"
    flags += " --dry-run --pair-micro-batches off"  # with room to spare, `auto` would take more memory for pairs

    def advice(more=""):
        with pytest.raises(UserError) as refusal:
            train(f"{flags} {more}".split())
        found = re.findall(r"(?::|; or) (--[^(]*) \(about (\S+) GiB", str(refusal.value))
        return {layout: float(gib) for layout, gib in found}

    peaks = advice()
    (roomy := tmp_path / "cluster").write_text(replace(Cluster.of_gpus("H100"), memory_gib=1e4).text)  # so no search
    for layout, gib in peaks.items():
        train(f"{flags} {layout} --cluster-file {roomy} --plan-file {tmp_path / 'plan'}".split())
        assert json.loads((tmp_path / "plan").read_text())["peak_bytes"] / 2**30 == pytest.approx(gib, abs=0.051)
    limit = min(peaks.values()) + 0.1
    assert max(advice(f"--gpu-memory {limit / USABLE}").values()) <= limit < max(peaks.values())


@pytest.mark.slow
def test_llama_70b_keeps_tp_in_a_node_and_takes_less_on_a_slower_link(plan):
    fast, slow = (
        plan(f"{LLAMA_70B} --gpu-memory 80 --intra-node-bandwidth {link}")["layouts"][0] for link in (360, 20)
    )
    assert size(slow, "tensor") < size(fast, "tensor") <= 8
    assert fast["parts_s"].get("pipeline", 0) < 0.15 * fast["step_time_s"]


@pytest.mark.slow
@pytest.mark.parametrize("model", [LLAMA_70B, QWEN_235B], ids=["dense", "experts"])
def test_the_search_takes_under_20_s_at_16384_ranks(plan, model):
    start = time.process_time()
    assert plan(f"{model} --world-size 16384 --global-batch-size 16384 --gpu-memory 80")["layouts"]
    assert time.process_time() - start < 20


def test_a_plan_file_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(UserError, match="Cannot write --plan-file"):
        dry_run(job(f"--dry-run --plan-file {tmp_path}"))


@pytest.mark.parametrize(
    ("flags", "per_rank"),
    [
        ("--lora-targets attention.q down", (64 + 64) + (96 + 64)),
        ("--lora-targets up --num-experts 4 --moe-router-topk 2", 2 * (64 + 96)),
    ],
)
def test_adapters_flops_count_in_the_plan_and_in_mfu(flags, per_rank):
    """`per_rank` is the number of adapter weights that a token meets, for each unit of --lora-rank."""

    def flops(rank):
        sizes = "--num-layers 1 --hidden-size 64 --num-attention-heads 4 --ffn-hidden-size 96 --padded-vocab-size 64"
        config = job(f"{sizes} --seq-length 8 --max-position-embeddings 8 {flags} --lora-rank {rank}", 1)
        (plan,) = RankPlan.all_of(config, Layout.of(config, 1))
        planned = sum(work_of(branch, plan.workload).matmuls for branch in plan.order[1].branches)
        return planned / plan.workload.tokens, flops_per_token(config.model, config.moe, causal=False, lora=config.lora)

    assert [more - less for more, less in zip(flops(5), flops(2))] == pytest.approx([3 * 6 * per_rank] * 2)
