"""Refuses a job that would offload more than its machines can hold. The kernel would kill it without a word."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from megatron.config import Config
from megatron.errors import UserError
from megatron.parallel.host_group import HostGroup
from megatron.parallel.mesh import Mesh
from megatron.planner.host import host_memory
from megatron.planner.rank import RankPlan
from megatron.planner.report import size_text

ROOT = Path("/")
# For each version of cgroups: where it is mounted, its file with the limit, and the key of what cannot be reclaimed.
CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}

Pool = tuple[str, float, int, int]  # its name, the bytes that ranks need of it, its free bytes, and those ranks' count


def check_host_memory(config: Config, mesh: Mesh, host_group: HostGroup) -> None:
    """Every rank must call it, before any has allocated what it offloads."""
    ranks = RankPlan.all_of(config, mesh.layout, [mesh.pp.rank], gpu=mesh.device.type != "cpu")
    held = max(map(host_memory, ranks), key=sum)
    need = sum(held) if held.optimizer or held.activations else 0
    host_group.together(
        lambda: {key: (name, need, free, 1) for key, name, free in _pools()} if need else {}, _refuse_shortage, _merged
    )


def _merged(parts: list[dict[str, Pool]]) -> dict[str, Pool]:
    pools: dict[str, Pool] = {}
    for key, (name, need, free, ranks) in (item for part in parts for item in part.items()):
        _, others_need, others_free, others = pools.get(key, (name, 0, free, 0))
        pools[key] = name, need + others_need, min(free, others_free), ranks + others
    return pools


def _refuse_shortage(pools: dict[str, Pool]) -> None:
    for name, need, free, ranks in pools.values():
        if need > free:
            raise UserError(
                f"Too little host memory: {ranks} {'ranks need' if ranks > 1 else 'rank needs'} {size_text(need)} for "
                f"what is offloaded, and {name} has {size_text(free)} free. Ask for more memory, or offload less, "
                "as with a lower --optimizer-offload-fraction. --dry-run shows what the host holds."
            )


def _pools() -> Iterator[tuple[str, str, int]]:
    """Yields a key, a name and the free bytes of this machine, and of each cgroup that limits this process.

    Containers on one machine have their own host names and their own paths of cgroups, so the keys use neither.
    """
    host = socket.gethostname()
    with suppress(FileNotFoundError):  # only Linux has these
        machine = (ROOT / "proc/sys/kernel/random/boot_id").read_text().strip()
        yield machine, host, _entry(ROOT / "proc/meminfo", "MemAvailable:") * 1024
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controller, own = line.split(":", 2)
            if controller not in CGROUPS:
                continue
            mount, limit_file, used = CGROUPS[controller]
            for group in (Path(own), *Path(own).parents):
                folder = ROOT / mount / group.relative_to("/")
                if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text().strip()) != "max":
                    free = max(int(limit) - _entry(folder / "memory.stat", used), 0)
                    name = f"the job's cgroup on {host}, which is limited to {size_text(int(limit))},"
                    yield f"{machine} {folder.stat().st_ino}", name, free


def _entry(table: Path, key: str) -> int:
    """Returns the number after `key`, or 0 where a sandbox leaves out the table or the key."""
    words = table.read_text().split() if table.exists() else []
    return int(words[words.index(key) + 1]) if key in words else 0
