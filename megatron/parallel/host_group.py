"""What ranks tell each other on the host, over gloo groups that neither wait for a GPU nor queue behind training.

Every rank reports to a root, which decides and announces its decision. Both travel along a tree (`tree.py`). A gloo
group has a socket between any two of its ranks, so each team of the tree has a group, and none spans the job.
"""

import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from domino import private
from domino.group import backend_of
from megatron.errors import UserError
from megatron.parallel.messages import decode, encode
from megatron.parallel.tree import teams_of

T = TypeVar("T")
Peer = tuple[Any, int]  # a team's group, and a rank in it
HEAD_BYTES = 512  # gloo must know a message's size. One of this size has its length, and all of it as a rule.


def from_all_ranks(value: T) -> list[T]:
    """Returns every rank's value. It uses the default group, so nothing may be queued on the device.

    Each rank's cost grows with the job.
    """
    content, device = bytearray(encode(value)), "cuda" if backend_of() == "nccl" else "cpu"
    longest = torch.tensor(len(content), device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    own = torch.frombuffer(content.ljust(int(longest)), dtype=torch.uint8).to(device)
    every = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(every, own)
    return [decode(each.cpu().numpy().tobytes()) for each in every]


@contextmanager
def naming_the_interface() -> Iterator[None]:
    """Adds advice on the network interface to an error in making a job's first gloo group.

    People set NCCL's variable, and gloo does not read it.
    """
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The ranks cannot connect over gloo, which a job on NCCL needs too ({cause}). Set GLOO_SOCKET_IFNAME to "
            "the whole name of a network interface that reaches the other nodes; gloo ignores NCCL_SOCKET_IFNAME."
        ) from None


class HostGroup:
    """All ranks. The root is the last one, which logs, or the first. Every method but `close` is collective."""

    def __init__(self, timeout: timedelta, root: Literal[0, -1] = -1) -> None:
        self.rank, self.size, self.timeout = dist.get_rank(), dist.get_world_size(), timeout
        self._order = -1 if root else 1
        place = range(self.size)[:: self._order].index(self.rank)
        self.leads = place == 0
        self._above: list[Peer] = []  # one, or none on the root
        self._below: list[Peer] = []
        # Not `new_group`, which every rank would have to call for every team. The count tells host groups apart.
        store = dist.PrefixStore("megatron/hosts", private.default_store())
        count = store.add(str(self.rank), 1)
        for team in teams_of(place, self.size):
            own = dist.PrefixStore(f"{count}/{team.start}/{team.step}", store)
            with naming_the_interface():
                group = dist.ProcessGroupGloo(own, team.index(place), len(team), timeout)
            if team[0] == place:
                self._below += [(group, other) for other in range(1, len(team))]
            else:
                self._above = [(group, 0)]

    def reduce(self, value: T, merge: Callable[[list[T]], T]) -> T | None:
        """All ranks' values as one, on the root. `merge` joins those of neighbouring ranks, given in their order."""
        if self._below:
            value = merge([value, *_receive(self._below)][:: self._order])
        _send(value, self._above)
        return value if self.leads else None

    def share(self, value: T) -> T:
        """The root's value."""
        (value,) = _receive(self._above) or [value]
        _send(value, self._below[::-1])  # first to those that have the most to pass it on to
        return value

    def collect(self, value: T) -> list[T]:
        """Every rank's value on the root, and an empty list elsewhere. Use `reduce` for large ones."""
        return self.reduce([value], _joined) or []

    def gather(self, numbers: Sequence[float]) -> list[list[float]]:
        """Collects numbers as `collect` does, and is quick enough for every step."""
        table = self.reduce(array("d", numbers).tobytes(), b"".join)
        return memoryview(table).cast("d", (self.size, len(numbers))).tolist() if table else []  # type: ignore[return-value]

    def first(self, value: T) -> T | None:
        """Returns, on all ranks, the lowest rank's value that is true."""
        return self.share(self.reduce(value or None, lambda values: next(filter(None, values), None)))

    def together(
        self,
        work: Callable[[], Any],
        then: Callable[[Any], Any] = lambda results: None,
        merge: Callable[[list[Any]], Any] | None = None,
    ) -> Any:
        """Runs `work` on every rank, then `then` on the root. All return its value, or all raise.

        `then` gets the list of results, or what `merge` makes of them on the way.
        """

        def merged(outcomes: list[Any]) -> Any:
            failure = next((outcome for outcome in outcomes if isinstance(outcome, _Failure)), None)
            return failure or _outcome(lambda: (merge or _joined)(outcomes))

        verdict = self.reduce(_outcome(work if merge else lambda: [work()]), merged)
        if self.leads and not isinstance(verdict, _Failure):
            verdict = _outcome(partial(then, verdict))
        if isinstance(verdict := self.share(verdict), _Failure):
            raise _error_classes().get(verdict.kind, UserError)(verdict.text)
        return verdict

    def close(self) -> None:
        """Drops the groups, to which nothing else refers."""
        self._above, self._below = [], []


def _send(value: object, peers: Sequence[Peer]) -> None:
    if peers:
        content = encode(value)
        message = bytearray(len(content).to_bytes(8, "little") + content).ljust(HEAD_BYTES)
        parts = torch.frombuffer(message, dtype=torch.uint8).tensor_split([HEAD_BYTES])
        sends = [group.send([part], to, tag) for group, to in peers for tag, part in enumerate(parts) if len(part)]
        for send in sends:
            send.wait()


def _receive(peers: Sequence[Peer]) -> list[Any]:
    def post(peer: Peer, size: int, tag: int) -> tuple[bytearray, Any]:
        part = bytearray(size)
        return part, peer[0].recv([torch.frombuffer(part, dtype=torch.uint8)], peer[1], tag)

    values = []
    for peer, (head, work) in zip(peers, [post(peer, HEAD_BYTES, 0) for peer in peers]):
        work.wait()
        rest = bytearray()
        if (missing := 8 + int.from_bytes(head[:8], "little") - HEAD_BYTES) > 0:
            rest, work = post(peer, missing, 1)
            work.wait()
        values.append(decode(head[8:] + rest))
    return values


def _joined(lists: list[list[T]]) -> list[T]:
    return list(chain.from_iterable(lists))


class _Failure(NamedTuple):
    kind: str  # the name of the exception's class
    text: str


def _error_classes() -> dict[str, type[Exception]]:
    kinds: list[type[Exception]] = [OSError, RuntimeError, *UserError.__subclasses__()]
    return {kind.__name__: kind for kind in kinds}


def _outcome(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except UserError as error:
        return _Failure(type(error).__name__, str(error))
    except OSError as error:
        text = f"{error.strerror or error} on rank {dist.get_rank()} ({error.filename or 'writing'})"
        return _Failure("OSError", text)
    except Exception as error:  # a fault of ours: show where, and still tell the other ranks
        sys.excepthook(type(error), error, error.__traceback__)
        return _Failure("RuntimeError", f"rank {dist.get_rank()}: {error!r}")
