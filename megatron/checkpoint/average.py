"""The mean of several checkpoints of one model, as a checkpoint whose tensors are computed when they are read."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import torch
from torch import Tensor

from megatron.checkpoint.compare import model_differences
from megatron.checkpoint.pieces import Stored
from megatron.checkpoint.source import Source
from megatron.checkpoint.tokenizer_files import available
from megatron.errors import UserError

TOKENS_COMPARED = 1000
MATRICES_COMPARED, ROWS_COMPARED = 16, 512
LEAST_LIKENESS = 0.25  # models from different random starts are near 0, and fine-tunings of one model near 1


def average(sources: Sequence[Source]) -> Source:
    """Returns the mean. It has the last one's flags and tokenizer, and only weights: no optimizer has been at them."""
    last, paths = sources[-1], [source.path.resolve() for source in sources]
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise UserError(f"--average names {twice[0]} twice; a run's folder stands for its newest checkpoint. Drop one.")
    tokenizer = available(last.tokenizer)
    for source in sources[:-1]:
        found = [phrase for kind in model_differences(source, last.model, last.moe) for phrase in kind]
        if source.model.vocab_size != last.model.vocab_size:
            found.append(f"the embedding has {source.model.vocab_size} rows there and {last.model.vocab_size} here")
        if source.own_block != last.own_block or (last.own_block and _shapes(source) != _shapes(last)):
            found.append("it was trained with another Recipe's block")
        if tokenizer and (other := available(source.tokenizer)):
            size = max(tokenizer.size, other.size)
            if not all(tokenizer.agrees(other, token) for token in range(0, size, size // TOKENS_COMPARED + 1)):
                found.append("its tokenizer has other tokens")
        if found:
            raise UserError(
                f"--average needs checkpoints of one model, but the checkpoint {source.path} differs from the last one "
                f"here, {last.path}: {'; '.join(found)}. Leave one of them out."
            )
    for source in sources:
        source.check_shapes()
    sources = [source.refusing_non_finite() for source in sources]
    for source in sources[:-1]:
        one_run = source.run_id is not None and source.run_id == last.run_id
        if not one_run and (likeness := _likeness(source, sources[-1])) < LEAST_LIKENESS:
            raise UserError(
                f"The weights of {source.path} and {last.path} are unrelated (their correlation is {likeness:.2f}), so "
                "their mean would be no model. --average needs checkpoints that were trained from one start."
            )

    exact = [source.tensors["weight"] | source.tensors.get("master", {}) for source in sources]
    weights = {}
    for name, weight in last.tensors["weight"].items():
        parts = [tensors[name] for tensors in exact]
        dtype = reduce(torch.promote_types, (part.dtype for part in parts), torch.float32)
        mean = Stored.whole(weight.shape, dtype, partial(_mean, parts, dtype))
        weights[name] = mean if weight.dtype.is_floating_point else weight  # a user's counts and masks
    return replace(last, index=lambda: {"weight": weights}, progress=None, counters={}, data=None, run_id=None)


def _likeness(one: Source, other: Source) -> float:
    """Returns the median correlation between the two models' matrices, over a sample of their layers."""
    shapes = sorted(_shapes(one).items())
    names = [name for name, shape in shapes if name.startswith("layers.") and len(shape) == 2]
    found = []
    for name in names[:: len(names) // MATRICES_COMPARED + 1]:
        pair = [source.tensors["weight"][name] for source in (one, other)]
        values = torch.stack(
            [each.rows(0, min(ROWS_COMPARED, each.shape[0])).read().flatten().double() for each in pair]
        )
        found.append(torch.corrcoef(values)[0, 1])
    return float(torch.stack(found).nanmedian())  # a constant matrix has no correlation


def _shapes(source: Source) -> dict[str, tuple[int, ...]]:
    return {name: stored.shape for name, stored in source.tensors["weight"].items()}


def _mean(parts: Sequence[Stored], dtype: torch.dtype) -> Tensor:
    total = parts[0].read().to(dtype)
    for part in parts[1:]:
        total += part.read()
    return total.div_(len(parts))
