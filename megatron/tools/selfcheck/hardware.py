"""Each rank's matmul speed and each group's bandwidth, with the slow ones marked.

A job runs at the pace of its slowest rank and its slowest link, so each is compared with its peers and not with a
fixed figure. All ranks work at once, as in training, so the limits of shared power and shared links show too.
"""

import platform
import statistics
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from domino.tuner import slowest
from megatron.parallel.host_group import from_all_ranks
from megatron.text import table
from megatron.tools.selfcheck.report import Report
from megatron.tools.selfcheck.results import training_precision

SLOW = 0.8  # of the median of its kind
REPEATS = 7
TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

Partition = list[list[int]]


def outliers(speeds: Sequence[float]) -> list[bool]:
    usual = statistics.median_high(speeds)
    return [speed < SLOW * usual for speed in speeds]


def kinds_of_group(hosts: Sequence[str]) -> dict[str, Partition]:
    """Returns the kinds of group from large to small, without the ranks that are left alone."""
    nodes = [[rank for rank, each in enumerate(hosts) if each == host] for host in dict.fromkeys(hosts)]
    rails = [[node[index] for node in nodes if index < len(node)] for index in range(max(map(len, nodes)))]

    def pairs(lists: Partition) -> Partition:
        return [ranks[i : i + 2] for ranks in lists for i in range(0, len(ranks), 2)]

    kinds = {
        "all ranks": [list(range(len(hosts)))],
        "one node": nodes,
        "one rank of each node": rails,
        "pair in a node": pairs(nodes),
        "pair across nodes": pairs(rails),
    }
    return {kind: [ranks for ranks in groups if len(ranks) > 1] for kind, groups in kinds.items()}


def partitions(hosts: Sequence[str]) -> dict[str, Partition]:
    """The kinds that differ, from small to large. The smallest slow group says where the fault lies."""
    distinct: dict[str, Partition] = {}
    for kind, groups in kinds_of_group(hosts).items():
        if groups and groups not in distinct.values():
            distinct[kind] = groups
    return dict(reversed(distinct.items()))


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """This rank's median time for `work`, which all ranks start together."""
    times, calls = [], 8 if device.type == "cuda" else 1  # enough that starting and stopping a GPU do not count
    for _ in range(REPEATS + 1):
        slowest(0.0, device)
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / calls)
    slowest(0.0, device)  # no rank goes on to close a group that another still uses
    return statistics.median(times[1:])


def matmul_speed(device: torch.device) -> float:
    """Floating-point operations a second."""
    size = 8192 if device.type == "cuda" else 1024
    a, b = torch.randn(2, size, size, device=device, dtype=TYPES[training_precision(device)])
    return 2 * size**3 / seconds(lambda: a @ b, device)


def bandwidth(groups: Partition, device: torch.device) -> tuple[float, float]:
    """The all-reduce bus bandwidth of this rank's group in bytes a second, and the error of its sum."""
    own, _ = dist.new_subgroups_by_enumeration(groups)
    ranks = next((ranks for ranks in groups if dist.get_rank() in ranks), None)
    if ranks is None:  # it must still join the barriers in `seconds`
        seconds(lambda: None, device)
        return 0.0, 0.0
    # Small whole numbers, whose sums fp32 holds exactly in any order.
    pattern = (torch.arange(2**26 if device.type == "cuda" else 2**20, device=device) % 251).float()
    values = pattern + ranks.index(dist.get_rank()) % 2
    dist.all_reduce(values, group=own)
    error = (values - (pattern * len(ranks) + len(ranks) // 2)).abs().nan_to_num(torch.inf).max().item()
    values.zero_()
    taken = seconds(lambda: dist.all_reduce(values, group=own), device)
    dist.destroy_process_group(own)
    return values.nbytes * 2 * (len(ranks) - 1) / len(ranks) / taken, error


def check_hardware(report: Report, device: torch.device) -> None:
    with report.running("matmul speed"):
        hosts, speeds = from_all_ranks(platform.node()), from_all_ranks(matmul_speed(device))
    report.say(f"\nMatmuls in {training_precision(device)}; SLOW is under {SLOW:.0%} of the median")
    labels = [[str(rank), host] for rank, host in enumerate(hosts)]
    report.say(table([["rank", "host", "TFLOP/s", ""], *_marked(report, labels, [speed / 1e12 for speed in speeds])]))

    rows: list[list[str]] = []
    for kind, groups in partitions(hosts).items():
        with report.running(f"bandwidth, {kind}"):
            speed, error = bandwidth(groups, device)
            speeds = from_all_ranks(speed)
            if not rows:
                report.say("\nAll-reduce: sums, and bus bandwidth")
            report.judge(f"all-reduce, {kind}", {"the sum": error}, limit=0)
        labels = [[kind, _few(ranks), _few(list(dict.fromkeys(hosts[rank] for rank in ranks)))] for ranks in groups]
        rows += _marked(report, labels, [min(speeds[rank] for rank in ranks) / 1e9 for ranks in groups])
    if rows:
        report.say(table([["group", "ranks", "hosts", "GB/s", ""], *rows]))


def _marked(report: Report, labels: list[list[str]], speeds: list[float]) -> list[list[str]]:
    slow = outliers(speeds)
    report.slow += sum(slow)
    return [[*label, f"{speed:,.3f}", "SLOW" if mark else ""] for label, speed, mark in zip(labels, speeds, slow)]


def _few(items: Sequence[object]) -> str:
    return ", ".join(map(str, items if len(items) <= 4 else [*items[:2], "...", items[-1]]))
