"""The table of GPUs, the cluster's flags and its file, and the link that each collective takes."""

import json
from dataclasses import replace

import pytest

from megatron.config.layout import Layout
from megatron.errors import UserError
from megatron.planner.cluster import Cluster, cluster_of, read_cluster
from megatron.planner.gpus import GPUS, gpu_named
from tests.config.jobs import job, refusal

H100 = Cluster.of_gpus("H100")


def described(flags, world=16):
    return cluster_of(job(f"--dry-run --world-size {world} {flags}"))


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H800 PCIe", "H800 PCIe"),
        ("NVIDIA H20", "H20"),
        ("NVIDIA H200", "H200"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA B300 SXM6 AC", "B300"),
        ("NVIDIA A100-PCIE-40GB", "A100 PCIe 40GB"),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("rtx4090", "RTX 4090"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000 Max-Q"),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("Quadro RTX 6000", None),
        ("GRID A100-4C", None),
        ("NVIDIA A40-8Q", None),
    ],
)
def test_a_gpu_is_known_by_whole_words(name, key):
    assert gpu_named(name) == key


def test_every_gpu_is_found_by_its_own_name():
    assert [gpu_named(name.lower()) for name in GPUS] == list(GPUS)


def test_flags_override_the_gpus_defaults():
    cluster, assumed = described("--gpu a100 --gpus-per-node 4 --inter-node-bandwidth 3")
    assert (cluster, assumed) == (replace(Cluster.of_gpus("A100"), gpus_per_node=4, inter_node_bandwidth=3), [])
    with pytest.raises(UserError, match=r"--gpu .*V100.* is not known. Use one of .*H100.*--cluster-file"):
        described("--gpu V100")


@pytest.mark.parametrize("flag", ["--gpu H100", "--gpus-per-node 4", "--inter-node-bandwidth 3", "--plan-file x"])
def test_a_real_run_refuses_the_planners_flags(flag):
    assert f"{flag.split()[0]} is for --dry-run" in refusal(flag)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_cluster_file_is_read_as_editors_save_it(tmp_path, encoding):
    (path := tmp_path / "cluster.json").write_text(f"\n{H100.text}\n", encoding, newline="\r\n")
    assert read_cluster(str(path)) == H100


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (H100.text[:-20], "is not JSON"),
        ("[]", "holds no JSON object"),
        ('{"name": "x"}', 'lacks "matmul_tflops"'),
        (H100.text.replace("latency_us", "latency"), "unknown key .latency."),
        (H100.text.replace("true", '"no"'), '"on_gpu" must be true or false'),
        (H100.text.replace(": 360", ": 0"), '"intra_node_bandwidth"'),
        (H100.text.replace(": 360", ": NaN"), '"intra_node_bandwidth"'),
        (H100.text.replace(": 360", ': "360 GB/s"'), '"intra_node_bandwidth"'),
    ],
    ids=range(8),
)
def test_a_wrong_cluster_file_is_refused(tmp_path, text, problem):
    (path := tmp_path / "cluster.json").write_text(text)
    with pytest.raises(UserError, match=f"--cluster-file .*cluster.json .*{problem}"):
        read_cluster(str(path))


def test_a_link_that_was_not_measured_is_assumed_aloud_or_asked_for(tmp_path):
    path, one_node = tmp_path / "cluster.json", json.loads(H100.text) | {"inter_node_bandwidth": None}
    path.write_text(json.dumps(one_node))
    cluster, (assumed,) = described(f"--cluster-file {path}")
    assert cluster == H100 and assumed.startswith("--inter-node-bandwidth is 45")

    path.write_text(json.dumps(one_node | {"name": "cpu"}))
    assert described(f"--cluster-file {path}", 8)[1] == []
    assert described(f"--cluster-file {path} --inter-node-bandwidth 2")[0].inter_node_bandwidth == 2
    with pytest.raises(UserError, match="has no inter_node_bandwidth, which 16 ranks need; give --inter-node-band"):
        described(f"--cluster-file {path}")


@pytest.mark.parametrize(
    ("tp", "axis", "ring", "inside", "between"),
    [
        (8, "tp", True, 1 / 100, 0),
        (8, "dp", True, 0, 1 / 10),  # one rank in each node
        (4, "dp", True, 0, 1 / 20),  # two, and so two network cards
        (4, "dp", False, 0, 6 / 7 / 10),  # six of its seven peers are in other nodes
        (16, "tp", True, 0, 1 / 80),
    ],
)
def test_a_collective_takes_the_link_that_its_ranks_share(tp, axis, ring, inside, between):
    cluster = replace(H100, intra_node_bandwidth=100, inter_node_bandwidth=10, latency_us=0)
    layout = Layout.of(job(f"--num-attention-heads 16 --tensor-model-parallel-size {tp}", 32), 32)
    assert cluster.collective(layout, (axis,), 1e9, ring=ring)[:2] == pytest.approx((inside, between))
