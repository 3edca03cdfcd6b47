"""Finds silent corruption: ranks that should hold the same weights, and do not.

Shard records say which values are copies of each other, whatever the axis: any two shards with the same name and
rectangle. Replicas get the same gradients and run the same update, so they stay equal to the bit. Master
weights and moments are all that outlives a step: the copies that compute uses are made from them again each time.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import torch
import xxhash

from megatron.errors import UserError
from megatron.parallel.host_group import HostGroup
from megatron.parallel.shards import Shard
from megatron.watch.verdict import rank_list

Key = tuple[str, tuple[int, ...], tuple[int, ...]]
State = Mapping[str, Sequence[Shard]]


def hashes(state: State) -> tuple[dict[Key, int], Counter[str]]:
    """Each shard's CRC-32, which catches every flipped bit and runs about as fast as the copy to the host.

    Also a term for each tensor. The primary's cancels the other holders', so over all ranks equal copies sum to 0.
    """
    found, terms = {}, Counter[str]()
    for kind, shards in state.items():
        for shard in shards:
            name = shard.name if kind == "weight" else f"the optimizer's {kind} of {shard.name}"
            crc = 0
            for part in [shard.tensor] if shard.remainder is None else [shard.tensor, shard.remainder]:
                crc = zlib.crc32(part.detach().reshape(-1).view(torch.uint8).cpu().numpy().data, crc)
            found[key := (name, shard.start, tuple(shard.tensor.shape))] = crc
            term = xxhash.xxh3_64_intdigest(repr((key, found[key])).encode())
            terms[name] += term * (1 - shard.holders if shard.primary else 1)
    return found, terms


def disagreement(ranks: Sequence[Mapping[Key, int]], hosts: Sequence[str]) -> str | None:
    holders: dict[Key, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, table in enumerate(ranks):
        for key, value in table.items():
            holders[key][value].append(rank)
    split = {key: sorted(sides.values(), key=len, reverse=True) for key, sides in holders.items() if len(sides) > 1}
    if not split:
        return None
    (name, _, _), (most, *others) = next(iter(split.items()))
    more = f" and {len(split) - 1} more tensors" if len(split) > 1 else ""
    if len(most) == len(others[0]):
        sides = " and ".join(f"rank {side[0]} on {hosts[side[0]]}" for side in (most, others[0]))
        return f"{sides} hold different values of {name}{more}, and no majority says which is right"
    odd = others[0][0]
    return f"rank {odd} on {hosts[odd]} differs from {rank_list(most)} in {name}{more}"


def check_replicas(state: State, host_group: HostGroup, hosts: Sequence[str], iteration: int) -> None:
    """Raises on every rank if any replica differs.

    Only the hashes of tensors that do are collected. Every rank must call it.
    """
    own, terms = hashes(state)
    odd = host_group.share({name for name, total in (host_group.reduce(terms, _summed) or {}).items() if total})
    tables = host_group.collect({key: value for key, value in own.items() if key[0] in odd})
    if problem := host_group.share(disagreement(tables, hosts)):
        raise UserError(
            f"Replicated weights have drifted apart by iteration {iteration}: {problem}. Nothing was saved from them. "
            "Test that device's memory, or leave it out, and start again from the last checkpoint."
        )


def _summed(parts: list[Counter[str]]) -> Counter[str]:
    total = Counter[str]()
    for part in parts:
        total.update(part)  # `+` would drop what is negative
    return total
