"""The samples of one part, by their number in the run: from files, shuffled or in order, or made up."""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from megatron.data.blend import Blend
from megatron.data.cache import IndexCache
from megatron.data.indexed import TokenFile
from megatron.data.plan import Plan
from megatron.data.sources import PARTS, Part, Source
from megatron.data.tokenizers import Tokenizer
from megatron.data.windows import MOST_ENTRIES, Excerpt, Windows
from megatron.errors import UserError


@dataclass(frozen=True)
class Sample:
    ids: np.ndarray  # seq_length + 1 of them, int64
    excerpts: list[Excerpt]
    file: TokenFile | None
    number: int  # in its own dataset's stream
    filler: int = 0  # the last ids are no data, if the file ended before the sample did


def _check_length(part: Part, wanted: int, limit: int) -> None:
    if wanted > limit:
        raise UserError(
            f"The run asks for {wanted:,} {part} samples, and the limit is {limit:,}. "
            "Check --train-iters, --train-samples, --eval-iters and --global-batch-size."
        )


class FileSamples:
    """Sample i of the run, for i from `plan.start` up to `len`. There are usually more than were asked for."""

    def __init__(self, part: Part, plan: Plan, sources: Sequence[Source], cache: IndexCache) -> None:
        self.plan = plan
        wanted = plan.stop - plan.start
        left = np.array([dataset.left(plan.seq_length) for dataset in plan.datasets])
        if plan.weights is not None:
            weights, length = plan.weights, sum(plan.shares())
        else:
            weights, length = left, int(left.sum() if len(left) == 1 else min(wanted, left.sum()))
            if length == 0:
                raise UserError(
                    f"The {part} blend has no weights, so it never repeats data, and it has no whole sample "
                    f"of --seq-length {plan.seq_length} to give. Put a weight before each prefix, or add data."
                )
        _check_length(part, wanted, MOST_ENTRIES)
        self._streams = [
            [
                Windows(source.file, source.sequences, epochs, plan.seq_length, (plan.seed + turn) % 2**32, cache)
                for turn, epochs in enumerate(dataset.stretches(plan.seq_length))
            ]
            for source, dataset in zip(sources, plan.datasets)
        ]
        self._blend = Blend(weights / np.sum(weights), length, sources[0].file.prefix, cache)
        # Shares are rounded up, so the blend's last samples may exhaust a dataset. Only those that the run reads count.
        if (self._blend.counts(length) > left).any():
            length = min(length, wanted)
        for dataset, drawn, has in zip(plan.datasets, self._blend.counts(length), left):
            if drawn > has:
                raise UserError(
                    f"The {part} blend would run out: it draws {drawn:,} samples from {dataset.path}, "
                    f"which gives {has:,}. Leave it out, or put a weight before each prefix."
                )
        self._length = plan.start + length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Sample:
        if not self.plan.start <= index < len(self):
            raise IndexError(index)
        dataset, drawn = self._blend[index - self.plan.start]
        number = place = self.plan.datasets[dataset].first + drawn
        for windows in self._streams[dataset]:
            if place < len(windows):
                break
            place -= len(windows)
        file, excerpts = windows.file, windows.excerpts(place)
        stretches = [file.read(file.start(excerpt.sequence) + excerpt.offset, excerpt.count) for excerpt in excerpts]
        return Sample(np.concatenate(stretches).astype(np.int64), excerpts, file, number)

    def positions(self, consumed: int) -> list[int]:
        """How far each dataset's stream has been read once the run has consumed this many samples."""
        drawn = self._blend.counts(max(min(consumed, len(self)) - self.plan.start, 0))
        return [dataset.first + int(count) for dataset, count in zip(self.plan.datasets, drawn)]


class WholeFiles:
    """Reads each file in its own order, for `--full-validation`, so that every token but its first is a label once.

    Window k of a file is the `seq_length + 1` tokens from position `k * seq_length`, as in training, but unshuffled.
    The last window is filled up with tokens that take no part in the loss. There is no index to build.
    """

    def __init__(self, plan: Plan, sources: Sequence[Source]) -> None:
        """`plan` gives the length, and names the files for ranks to compare."""
        self.plan, self._sources = plan, sources
        for source in sources:
            source.file.verify()
        windows = [-(-(source.tokens - 1) // plan.seq_length) for source in sources]
        self._firsts = list(accumulate(windows, initial=0))
        if not len(self):
            raise UserError(
                f"--full-validation has one token of {sources[0].file.prefix}, so none to predict. Add data."
            )

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Sample:
        if not 0 <= index < len(self):
            raise IndexError(index)
        which = bisect_right(self._firsts, index) - 1
        file, sequences, number = self._sources[which].file, self._sources[which].sequences, index - self._firsts[which]
        start = file.start(sequences.start) + number * self.plan.seq_length
        stop = min(start + self.plan.seq_length + 1, file.start(sequences.stop))
        first, last = (bisect_right(sequences, at, key=file.start) - 1 for at in (start, stop - 1))
        excerpts = []
        for sequence in sequences[first : last + 1]:
            low, high = max(start, file.start(sequence)), min(stop, file.start(sequence + 1))
            excerpts += [Excerpt(sequence, low - file.start(sequence), high - low)] if high > low else []
        filler = self.plan.seq_length + 1 - (stop - start)
        return Sample(
            np.pad(file.read(start, stop - start).astype(np.int64), (0, filler)), excerpts, file, number, filler
        )


class MockSamples:
    """Documents that count upward from a random id, so a model learns them fast. A sample follows from its number."""

    def __init__(self, part: Part, plan: Plan, tokenizer: Tokenizer) -> None:
        _check_length(part, plan.stop, sys.maxsize)
        self.plan, self._tokenizer = plan, tokenizer
        self._part = PARTS.index(part)

    def __len__(self) -> int:
        return self.plan.stop

    def __getitem__(self, index: int) -> Sample:
        if not 0 <= index < len(self):
            raise IndexError(index)
        random = np.random.RandomState([self.plan.seed, self._part, *divmod(index, 2**32)])
        total = self.plan.seq_length + 1
        ids = np.empty(total, np.int64)
        excerpts: list[Excerpt] = []
        at = 0
        while at < total:
            length, first = random.randint(2, total + 1), random.randint(self._tokenizer.size)
            document = np.append((first + np.arange(length - 1)) % self._tokenizer.size, self._tokenizer.eod)
            count = min(length, total - at)
            ids[at : at + count] = document[:count]
            excerpts.append(Excerpt(len(excerpts), 0, count))
            at += count
        return Sample(ids, excerpts, None, index)
