"""A socket from every rank to rank 0, carrying one JSON object a line."""

import errno
import json
import os
import secrets
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron.errors import UserError
from megatron.launch.place import Place
from megatron.parallel.tree import collector_of, reporting_to

KEY = "megatron/watch"
PATIENCE_S = 10  # for a single send, or a greeting
KEEPALIVE_S = 120  # firewalls forget a connection that is idle for long
SPARE_FILES = 1024  # on rank 0, beside a line to each rank and that rank's connection to the store
Message = dict[str, Any]


@dataclass(frozen=True)
class Process:
    host: str
    pid: int
    namespace: str  # where the pid is valid: nodes and containers can share a host name

    @staticmethod
    def this() -> "Process":
        try:
            namespace = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
        except OSError:
            namespace = secrets.token_hex(8)  # unlike any other's, so nobody acts on this pid
        return Process(socket.gethostname(), os.getpid(), namespace)


@dataclass(frozen=True)
class Welcome:
    token: str  # names this start of the job
    hub: Process
    collector: tuple[str, int] | None = None  # where this rank's heartbeats go, if not to the hub


class Line:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(PATIENCE_S)
        self.socket = connection
        self.unread = b""
        self.closed = False  # by the other end

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, **message: Any) -> None:
        """A lost peer is noticed by reading, so sending never raises."""
        with suppress(OSError):
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Message]:
        """The messages that have arrived whole. Call when the socket is readable."""
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            data = b""
        self.closed = not data
        *whole, self.unread = (self.unread + data).split(b"\n")
        return [json.loads(text) for text in whole]

    def greeting(self, token: str, patience_s: float = PATIENCE_S) -> Message | None:
        """The first message, if it comes from this job. It reads no further, and ignores anything malformed."""
        text = b""
        with suppress(OSError, ValueError, AttributeError, RecursionError):
            self.socket.settimeout(patience_s)
            while len(text) < 4096 and not text.endswith(b"\n") and (seen := self.socket.recv(4096, socket.MSG_PEEK)):
                text += self.socket.recv(seen.find(b"\n") + 1 or len(seen))
            self.socket.settimeout(PATIENCE_S)
            message: Message = json.loads(text)
            if message.get("token") == token:
                return message
        return None


def gather_lines(store: dist.Store, place: Place, timeout_s: float) -> tuple[str, dict[int, tuple[Line, Process]]]:
    """Waits, on rank 0, for every other rank. Returns a token that names this start of the job, and their lines."""
    token = secrets.token_hex(16)
    lines: dict[int, tuple[Line, Process]] = {}
    collectors: dict[int, tuple[str, int] | None] = {0: None}
    if place.world_size == 1:
        return token, lines
    if place.one_machine or not socket.has_dualstack_ipv6():
        listener = socket.create_server((place.master if place.one_machine else "", 0), backlog=place.world_size)
    else:
        listener = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=place.world_size)
    with listener:
        store.set(KEY, json.dumps({"port": listener.getsockname()[1], "token": token}))
        deadline = time.monotonic() + timeout_s
        while len(lines) < place.world_size - 1:
            listener.settimeout(max(0.001, deadline - time.monotonic()))
            try:
                line = Line(listener.accept()[0])
            except TimeoutError:
                missing = [rank for rank in range(1, place.world_size) if rank not in lines]
                raise UserError(
                    f"{len(missing)} of {place.world_size} ranks did not start within {timeout_s:.0f} s, the first "
                    f"being rank {missing[0]}. Look at their nodes' logs, and check WORLD_SIZE and MASTER_ADDR."
                ) from None
            except OSError as error:
                if error.errno != errno.EMFILE:
                    raise
                raise UserError(
                    f"Rank 0 may not open enough sockets for {place.world_size} ranks. Raise the hard limit on open "
                    f"files (ulimit -Hn) on its host to {2 * place.world_size + SPARE_FILES}."
                ) from None
            if hello := line.greeting(token):
                lines[hello["rank"]] = line, Process(**hello["process"])
                collectors[hello["rank"]] = hello["collects_at"]
            else:
                line.socket.close()
    store.delete_key(KEY)
    # Reply only once all have connected: a rank expects the hub's heartbeats from the moment it gets its reply.
    this = asdict(Process.this())
    for rank, (line, _) in lines.items():
        line.send(token=token, process=this, collector=collectors[collector_of(rank, place.world_size)])
    return token, lines


def call_rank_0(store: dist.Store, place: Place, timeout_s: float) -> tuple[Line, Welcome, socket.socket | None]:
    """Connects one of the other ranks to rank 0. It also returns the socket on which a collector listens.

    torchrun's store outlives a restart, so the address found there may be a stale one.
    """
    started = time.monotonic()
    while (waited := time.monotonic() - started) < timeout_s:
        try:
            address = json.loads(store.get(KEY)) if store.check([KEY]) else None
        except dist.DistError:  # rank 0 has given up, and taken the store with it
            break
        if address:
            with suppress(OSError), ExitStack() as stack:
                connection = stack.enter_context(socket.create_connection((place.master, address["port"]), PATIENCE_S))
                _keep_alive(connection)
                line, host, listener = Line(connection), connection.getsockname()[0], None
                if reporting_to(place.rank, place.world_size):
                    listener = stack.enter_context(socket.create_server((host, 0), family=connection.family))
                own = {"process": asdict(Process.this()), "collects_at": listener and listener.getsockname()[:2]}
                line.send(token=address["token"], rank=place.rank, **own)
                if reply := line.greeting(address["token"], timeout_s + PATIENCE_S):  # it comes once all have called
                    stack.pop_all()
                    # A collector beside rank 0 may have a loopback address, which means nothing on another host.
                    at = reply["collector"]
                    at = tuple(at) if at and ip_address(at[0]).is_loopback == ip_address(host).is_loopback else None
                    return line, Welcome(address["token"], Process(**reply["process"]), at), listener
        time.sleep(min(0.05 + waited / 10, 1))  # all ranks ask one store
    raise UserError(
        f"Rank {place.rank} did not hear from rank 0 on {place.master} within {timeout_s:.0f} s. Check that rank 0 "
        "started, that MASTER_ADDR is its host, and that no firewall lies between the nodes."
    )


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_S)
