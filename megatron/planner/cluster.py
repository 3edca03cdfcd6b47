"""The speeds that a step's time follows from: a known GPU's, or those that tools/selfcheck.py has measured."""

import json
import math
from bisect import bisect_left
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from megatron.config import Config
from megatron.config.flag import flag, flags_of, option, quoted
from megatron.config.layout import Axes, Layout
from megatron.errors import UserError, summary
from megatron.planner.gpus import GPUS, HOST_BANDWIDTH, PCIE_4, gpu_named, memory_gib

USUAL_GPU = "H100"
LARGEST_FILE = 2**16
LINKS = ("intra_node_bandwidth", "inter_node_bandwidth")
# Shares of the data sheet's figures, fitted to the H100 runs that benchmarks/recorded.py marks for it.
MATMUL_SHARE, MEMORY_SHARE, COPY_SHARE = 0.77, 0.78, 0.33


class Transfer(NamedTuple):
    """The seconds that collectives take."""

    inside: float = 0.0  # on the link in a node
    between: float = 0.0  # on the network
    copying: float = 0.0  # from the compute that runs beside them

    @property
    def seconds(self) -> float:
        return self.inside + self.between


def _speed(help: str, **default: Any) -> Any:
    return flag(help=help, least=1e-9, most=1e9, **default)


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """The keys of a cluster file. Bandwidths are in GB/s."""

    name: str = flag(help="The device.")
    on_gpu: bool = flag(True, "A GPU runs beside its host; a CPU is its own.")
    peak_tflops: float | None = _speed("For MFU.", default=None)
    memory_gib: float | None = _speed("What the driver offers of a GPU's memory.", default=None)
    matmul_tflops: float = _speed("Of large matmuls: in half precision on GPUs, and in fp32 on CPUs.")
    attention_tflops: float = _speed("Of causal attention, forward and backward.")
    memory_bandwidth: float = _speed("Of the kernels between matmuls.")
    operator_us: float = flag(15.0, "The host's time for one of PyTorch's operators.", least=0, most=1e9)
    gpus_per_node: int = flag(8, "Ranks that the faster link joins.", least=1)
    intra_node_bandwidth: float | None = _speed("Bus bandwidth in a node.", default=None)
    inter_node_bandwidth: float | None = _speed("Bus bandwidth between nodes, for each GPU.", default=None)
    host_bandwidth: float | None = _speed("Of a GPU's copies to and from its host, each way.", default=None)
    send_speedup: float = _speed("Of a send in one direction, over the bus bandwidth.", default=1.0)
    copy_bandwidth: float = _speed("Compute loses the time that copying a collective's bytes takes at this rate.")
    latency_us: float = flag(10.0, "Of a collective, for each node that it spans.", least=0, most=1e9)
    collective_us: float = flag(105.0, "The host's time in the back end, for one collective.", least=0, most=1e9)

    @classmethod
    def of_gpus(cls, name: str) -> "Cluster":
        gpu = GPUS[name]
        return cls(
            name=name,
            peak_tflops=gpu.tflops,
            memory_gib=gpu.memory,
            matmul_tflops=MATMUL_SHARE * gpu.tflops,
            attention_tflops=gpu.attention_share * gpu.tflops,
            memory_bandwidth=MEMORY_SHARE * gpu.memory_bandwidth,
            copy_bandwidth=COPY_SHARE * gpu.memory_bandwidth,
            gpus_per_node=gpu.per_node,
            intra_node_bandwidth=gpu.intra_node_bandwidth,
            inter_node_bandwidth=gpu.inter_node_bandwidth,
        )

    @property
    def text(self) -> str:
        """Returns the text that `read_cluster` takes."""
        return json.dumps(asdict(self), indent=1) + "\n"

    def collective(self, layout: Layout, axes: Axes, sent: float, count: float = 1, *, ring: bool = True) -> Transfer:
        """Returns the time of `count` collectives over `axes`, in which a rank sends `sent` bytes in all.

        A ring leaves a node through the network cards of all its ranks there. An all-to-all sends each part directly.
        """
        size = layout.size(axes)
        if size == 1:
            return Transfer()
        near, (inside, between) = _neighbours(layout, axes, self.gpus_per_node), self._rates
        copying, latency = sent / self.copy_bandwidth / 1e9, count * self.latency_us / 1e6
        if near == size:
            return Transfer(latency + sent / inside, 0, copying)
        if ring:
            rate = min(inside, near * between) if near > 1 else between
            return Transfer(0, latency * size / near + sent / rate, copying)
        slower = max((size - near) / between, (near - 1) / inside)
        return Transfer(0, 2 * latency + sent * slower / (size - 1), copying)

    def send(self, layout: Layout, sent: float) -> float:
        """Seconds from one pipeline stage to the next, on the slowest such hop."""
        rate = self._rates[layout.world_size > self.gpus_per_node] * self.send_speedup
        return self.latency_us / 1e6 + sent / rate

    def host_copy(self, size: float) -> float:
        """Returns the seconds in which `size` bytes go to the host or come from it. Both directions run at once."""
        usual = HOST_BANDWIDTH.get(gpu_named(self.name) or "", PCIE_4) if self.on_gpu else self.memory_bandwidth / 2
        return size / (self.host_bandwidth or usual) / 1e9

    @property
    def _rates(self) -> tuple[float, float]:
        """`cluster_of` lets a link stay unknown only if the job cannot use it."""
        return (self.intra_node_bandwidth or math.inf) * 1e9, (self.inter_node_bandwidth or math.inf) * 1e9


@lru_cache(maxsize=4096)
def _neighbours(layout: Layout, axes: Axes, per_node: int) -> int:
    """The ranks that a group has in the first node. That of the node's last rank has the fewest."""
    return bisect_left(layout.group(axes, min(per_node, layout.world_size) - 1), per_node)


def cluster_of(config: Config) -> tuple[Cluster, list[str]]:
    """What the flags describe, and what is assumed where they are silent."""
    run, assumed = config.run, []
    if run.cluster_file:
        cluster = read_cluster(run.cluster_file)
    elif known := gpu_named(run.gpu or USUAL_GPU):
        cluster = Cluster.of_gpus(known)
        if run.gpu is None:
            assumed.append(f"the GPUs are {known}s; --gpu or --cluster-file says otherwise")
    else:
        raise UserError(
            f"--gpu {quoted(run.gpu or '')} is not known. Use one of {', '.join(GPUS)}; or measure yours with "
            "tools/selfcheck.py --cluster-file FILE, and give that here."
        )
    given = {name: getattr(run, name) for name in ("gpus_per_node", *LINKS)}
    given["peak_tflops"] = config.logging.peak_tflops
    given["memory_gib"] = run.gpu_memory or cluster.memory_gib or memory_gib(cluster.name)
    cluster = replace(cluster, **{name: value for name, value in given.items() if value is not None})

    needed = min(config.world_size, cluster.gpus_per_node) > 1, config.world_size > cluster.gpus_per_node
    for link in (link for link, used in zip(LINKS, needed) if used and getattr(cluster, link) is None):
        if not (known := gpu_named(cluster.name)):
            raise UserError(
                f"--cluster-file {run.cluster_file} has no {link}, which {config.world_size} ranks need; "
                f"give {option(link)}, or run the self-check on more ranks."
            )
        cluster = replace(cluster, **{link: getattr(GPUS[known], link)})
        assumed.append(f"{option(link)} is {getattr(cluster, link):g}, since the self-check did not cross that link")
    return cluster, assumed


def read_cluster(path: str) -> Cluster:
    def refusal(problem: str) -> UserError:
        return UserError(f"--cluster-file {path} {problem}; tools/selfcheck.py --cluster-file FILE writes one.")

    try:
        with open(path, "rb") as file:
            values = json.loads(file.read(LARGEST_FILE))
    except OSError as error:
        raise refusal(f"cannot be read ({error.strerror})") from None
    except (ValueError, RecursionError) as error:
        raise refusal(f"is not JSON of at most {LARGEST_FILE:,} bytes ({summary(error)})") from None
    if not isinstance(values, dict):
        raise refusal("holds no JSON object")
    keys, found = {each.name: each for each in flags_of(Cluster)}, {}
    for name, value in values.items():
        if name not in keys:
            raise refusal(f"has the unknown key {quoted(name)}")
        if keys[name].type is bool and not isinstance(value, bool):
            raise refusal(f'is wrong: "{name}" must be true or false')
        try:
            if value is not None:
                found[name] = value if keys[name].type is bool else keys[name].read([str(value)])
        except ValueError as error:
            raise refusal(f'is wrong: "{name}" {error}') from None
    if missing := [f'"{name}"' for name, each in keys.items() if each.required and name not in found]:
        raise refusal(f"lacks {', '.join(missing)}")
    return Cluster(**found)
