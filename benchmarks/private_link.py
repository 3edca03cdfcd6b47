"""A real slow link on one machine: the loopback of a network namespace of the benchmark's own, under a token bucket.

Both directions share the rate. The machine's own interfaces are never touched: `limit` refuses to run anywhere but
in a namespace that `launch` made.
"""

import math
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from megatron.errors import UserError

OUTER_NAMESPACE = "BENCHMARK_OUTER_NETWORK"  # the launcher's namespace, handed to the ranks inside the new one

# glibc returns large blocks to the system, and faults them in again on every use. Keeping them, as a GPU's caching
# allocator does, takes that cost and its noise from all contenders alike.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def launch(script: str, argv: Sequence[str], ranks: int, private: bool) -> NoReturn:
    """Replaces this process with `ranks` ranks of `script`, on a link of their own if `private`."""
    environment = {"OMP_NUM_THREADS": "1", **KEEP_MEMORY, **os.environ}
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    if private:
        environment["PATH"] += ":/usr/sbin:/sbin"
        unshare = ["unshare", "--net"]
        if os.geteuid() != 0:
            unshare.append("--map-root-user")
        if missing := [name for name in ("unshare", "ip", "tc") if not shutil.which(name, path=environment["PATH"])]:
            raise UserError(f"a limited link needs {' and '.join(missing)}: install util-linux and iproute2, on Linux.")
        trial = subprocess.run([*unshare, "true"], env=environment, capture_output=True, text=True)
        if trial.returncode:
            raise UserError(
                f"a limited link needs a network namespace, which this machine refuses ({trial.stderr.strip()}). "
                "Run as root, or use --links inf."
            )
        environment["CUDA_VISIBLE_DEVICES"] = ""  # GPUs would not use the link
        environment |= {OUTER_NAMESPACE: os.readlink("/proc/self/ns/net"), "GLOO_SOCKET_IFNAME": "lo"}
        command = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command, "--master-addr", "127.0.0.1"]
    else:
        command.append("--standalone")
    os.execvpe(command[0], [*command, "--", script, *argv], environment)


def is_private() -> bool:
    outer = os.environ.get(OUTER_NAMESPACE)
    return outer is not None and outer != os.readlink("/proc/self/ns/net")


def bytes_sent() -> int:
    """The kernel's own count for the loopback."""
    lines = (line.split() for line in Path("/proc/net/dev").read_text().splitlines())
    return next(int(fields[9]) for fields in lines if fields[0] == "lo:")


def limit(mbit: float) -> None:
    """Sets the private link's rate, in Mbit/s. Infinity removes the limit."""
    if not is_private():
        raise UserError("only the benchmark's private link can be limited: start it with python, not with torchrun.")
    bucket = (
        ["tbf", "rate", f"{max(1, round(mbit * 1000))}kbit", "burst", "512kb", "latency", "200ms"]
        if math.isfinite(mbit)
        else ["noqueue"]
    )
    subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", *bucket], check=True)
