"""Which layers each pipeline stage has. Stage s runs on pipeline rank s % ranks, and may have no layer.

The first stage also has the embedding, and the last the head and multi-token prediction.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from domino.slices import share
from megatron.config.flag import option, quoted
from megatron.config.job import Config
from megatron.config.model import MOST_LAYERS

INTERLEAVING = ("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank")
ENDS = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
ACCOUNTS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
FLAGS = (*INTERLEAVING, *ENDS, *ACCOUNTS, "pipeline_model_parallel_layout")
LAYOUT = option(FLAGS[-1])
LONGEST_LAYOUT = 3 * MOST_LAYERS  # letters and bars, once multiplied out


class Stages(NamedTuple):
    ranks: int
    layers: int
    chunks: int  # virtual stages on each rank
    ends: tuple[int | None, int | None]  # the layers of the first and the last rank, where they are given
    counted: tuple[bool, bool]  # whether the embedding, and the head, each take a layer's place
    layout: str | None

    @classmethod
    def of(cls, config: Config) -> "Stages":
        flags, layers = config.parallel, config.model.num_layers
        size, chunks, first, last, embedding, loss, layout = (getattr(flags, name) for name in FLAGS)
        if (ranks := flags.pipeline_model_parallel_size) == 1:
            return cls(1, layers, 1, (None, None), (False, False), None)
        counted = bool(embedding and not first), bool(loss and not last)
        if layout:
            chunks = len(_written_out(layout)) // ranks
        elif size:
            chunks = -(-(layers + sum(counted)) // (ranks * size))
        return cls(ranks, layers, chunks or 1, (first, last), counted, layout)

    def places(self) -> list[int]:
        """Counts each rank's layers, and what is counted as one."""
        held = {rank: count for rank, count in zip((0, self.ranks - 1), self.ends) if count}
        free = [rank for rank in range(self.ranks) if rank not in held]
        rest = self.layers + sum(self.counted) - sum(held.values())
        held |= {rank: len(share(rest, len(free), index)) for index, rank in enumerate(free)}
        return [held[rank] for rank in range(self.ranks)]

    def cut(self) -> list[range]:
        """The layers of each virtual stage, in the model's order."""
        if self.layout:
            counts = [stage.count("t") for stage in _written_out(self.layout)]
        else:
            places = self.places()
            counts = [len(share(own, self.chunks, chunk)) for chunk in range(self.chunks) for own in places]
            counts[0] -= self.counted[0]
            counts[-1] -= self.counted[1]
        return [range(stop - count, stop) for count, stop in zip(counts, accumulate(counts))]


@lru_cache(maxsize=8)
def _written_out(layout: str) -> tuple[str, ...]:
    """The stages of Megatron's notation, in lower case. Empty if it has a fault, which `layout_problems` names."""
    try:
        return tuple(_multiplied(layout).split("|"))
    except ValueError:
        return ()


def _multiplied(layout: str) -> str:
    groups: list[list[str]] = [[]]  # the terms inside each bracket that is open
    length = 0
    for token in re.findall(r"\*[0-9]{1,9}|[^\s,]", layout.strip().strip("'\"")):
        terms = groups[-1]
        if token in "ETMLetml|":
            terms.append(token.lower())
            length += 1
        elif token == "(":
            groups.append([])
        elif token == ")" and len(groups) > 1:
            groups[-2].append("".join(terms))
            groups.pop()
        elif len(token) > 1 and terms:
            length += len(terms[-1]) * (int(token[1:]) - 1)
            terms[-1] *= int(token[1:]) if length <= LONGEST_LAYOUT else 1
        else:
            raise ValueError(f"has a stray {token!r}")
        if length > LONGEST_LAYOUT:
            raise ValueError(f"multiplies out to more than {LONGEST_LAYOUT:,} letters")
    if len(groups) > 1:
        raise ValueError("leaves a bracket open")
    return "".join(groups[0])


def layout_problems(config: Config) -> Iterator[str]:
    """The first fault of a written layout that no number of ranks cures."""
    if not (layout := config.parallel.pipeline_model_parallel_layout):
        return
    given, model = f"{LAYOUT} {quoted(layout)}", config.model
    try:
        letters = _multiplied(layout).replace("|", "")
    except ValueError as error:
        yield (
            f"{given} {error}. Write E for the embedding, t for a layer, m for multi-token prediction, L for the loss "
            "and | between stages, and repeat with *N, as in 'Et*3|(tt|)*5,L'."
        )
        return
    stages, layers, depths = _written_out(layout), letters.count("t"), letters.count("m")
    if others := _spelt(config, *FLAGS[:-1]):
        yield f"{LAYOUT} alone shapes the stages; drop {others}."
    elif not (re.fullmatch("et*m*l", letters) and "e" in stages[0] and "l" in stages[-1]):
        yield f"{given} must start with E, then have every t, then any m, and end with L."
    elif layers != model.num_layers:
        yield f"{given} has {layers} t, but --num-layers is {model.num_layers}; write one for each layer."
    elif depths != (wanted := model.mtp_num_layers or 0):
        yield f"{given} has {depths} m, but --mtp-num-layers is {wanted}; write one for each."


def size_problems(config: Config) -> Iterator[str]:
    """Yields the problems that another number of pipeline ranks could cure."""
    stages, interleaving = Stages.of(config), _spelt(config, *INTERLEAVING)
    ranks, layers, ends = stages.ranks, stages.layers, [count for count in stages.ends if count]
    size, counted = f"--pipeline-model-parallel-size {ranks}", sum(stages.counted)
    rest, others = layers - sum(ends), ranks - len(ends)
    if layout := config.parallel.pipeline_model_parallel_layout:
        if not any(layout_problems(config)):
            yield from _layout_size_problems(_written_out(layout), ranks, size)
    elif ranks > layers + counted:
        yield f"{size} is above --num-layers {layers}: every stage needs a layer."
    elif ranks == 1:
        if interleaving and config.parallel.num_virtual_stages_per_pipeline_rank != 1:
            yield f"{interleaving} interleaves a pipeline; give --pipeline-model-parallel-size 2 or more, or drop it."
    elif rest < others - counted or (rest and not others):
        yield (
            f"With {_spelt(config, *ENDS)}, {rest} of {layers} layers are left for the other {others} stages; "
            f"give the ends {'at most' if others else 'exactly'} {layers - others + counted} in all."
        )
    elif stages.chunks > (fewest := min(stages.places())):
        yield (
            f"{interleaving} makes {stages.chunks} chunks on each pipeline rank, but one holds only {fewest} layers; "
            f"use --num-virtual-stages-per-pipeline-rank {fewest} or fewer."
        )


def _layout_size_problems(stages: tuple[str, ...], ranks: int, size: str) -> Iterator[str]:
    if len(stages) % ranks or ranks == 1 < len(stages):
        noun = "stages" if len(stages) > 1 else "stage"
        yield f"{LAYOUT} has {len(stages)} {noun}, which {size} cannot share out" + (
            "; each rank needs equally many." if ranks > 1 else "; give 2 or more, or drop it."
        )
    elif idle := [rank for rank in range(ranks) if not "".join(stages[rank::ranks]).strip("m")]:
        why = ", since m runs on the last stage" if "m" in "".join(stages[idle[0] :: ranks]) else ""
        yield f"{LAYOUT} leaves pipeline rank {idle[0]} with nothing to compute{why}; move a t there."


def notices(config: Config) -> Iterator[str]:
    layout = config.parallel.pipeline_model_parallel_layout
    if layout and "m" in "".join(_written_out(layout)[:-1]):
        yield (
            f"Warning: multi-token prediction runs on the last stage, with L, and not where {LAYOUT} has its m. "
            "The result is the same; for an even load, move layers from the last rank to the one with the m."
        )


def _spelt(config: Config, *names: str) -> str:
    values = {name: getattr(config.parallel, name) for name in names}
    return " and ".join(
        option(name) if value is True else f"{option(name)} {value}" for name, value in values.items() if value
    )
