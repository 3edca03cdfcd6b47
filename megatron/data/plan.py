"""A plan is everything that fixes a part's sample order. It is what a checkpoint stores of the data.

Each dataset has its own stream of samples. It starts as Megatron's order for the number of samples first requested.
If a later run needs more, it is extended by another shuffle, with the next seed.

A plan says where in its stream each dataset begins, and at which sample of the run the blend begins. In a new run both
are 0, which is exactly Megatron. After a change of data, the new plan begins each dataset where it stood and only ever
appends to its stream, so no sample is repeated or skipped.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from megatron.data.sources import Source
from megatron.data.windows import Epochs
from megatron.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Dataset:
    path: str  # for people; `identity` says which data it is
    identity: str
    sequences: tuple[int, int]
    tokens: int
    weight: float | None
    requests: tuple[int | None, ...] = ()  # the samples asked for by the first shuffle, and by each extension
    first: int = 0  # its samples that were used before the plan's start
    position: int = 0  # and those used when the plan was saved
    reshuffled: bool = False  # it was read at another length, so `position` does not say which text has been read

    def stretches(self, seq_length: int) -> list[Epochs]:
        return [Epochs.of(self.tokens, request, seq_length) for request in self.requests]

    def left(self, seq_length: int) -> int:
        return sum(epochs.samples for epochs in self.stretches(seq_length)) - self.first


@dataclass(frozen=True, kw_only=True)
class Plan:
    origin: str  # "files", or words for data that has no files
    seed: int
    seq_length: int
    sampler: str
    stop: int  # the samples that the whole run asks for
    start: int = 0
    datasets: tuple[Dataset, ...] = ()
    resting: tuple[Dataset, ...] = ()  # left the blend earlier, and go on from their position if they return

    def to_json(self) -> dict[str, Any]:
        record = json.loads(json.dumps(asdict(self)))  # tuples become lists, so it equals a record read from disk
        for dataset in record["datasets"] + record["resting"]:
            if not dataset["reshuffled"]:  # so that releases without the key can resume
                del dataset["reshuffled"]
        return record

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "Plan":
        def datasets(entries: list[dict[str, Any]]) -> tuple[Dataset, ...]:
            return tuple(
                Dataset(**{**entry, "sequences": tuple(entry["sequences"]), "requests": tuple(entry["requests"])})
                for entry in entries
            )

        try:
            return Plan(**{**saved, "datasets": datasets(saved["datasets"]), "resting": datasets(saved["resting"])})
        except (KeyError, TypeError):
            raise UserError(
                "The checkpoint's data record cannot be read. Load an earlier one, or pass --allow-data-change."
            ) from None

    @property
    def weights(self) -> np.ndarray | None:
        """Returns the normalised weights, or None if the flags give none."""
        given = [dataset.weight for dataset in self.datasets]
        return None if not given or None in given else np.array(given) / np.sum(np.array(given))

    @property
    def end(self) -> int:
        """One past the last sample: about `stop` for a blend, and the end of the last epoch for a single file."""
        if self.weights is not None:
            return self.start + sum(self.shares())
        return self.start + self.datasets[0].left(self.seq_length) if len(self.datasets) == 1 else self.stop

    @property
    def stretches(self) -> list[list[Epochs]]:
        return [dataset.stretches(self.seq_length) for dataset in self.datasets]

    def shares(self) -> list[int]:
        """What a weighted blend asks of each dataset, before the surplus."""
        assert self.weights is not None
        return [math.ceil((self.stop - self.start) * weight) for weight in self.weights]

    def reading(self, sources: Sequence[Source], surplus: float) -> "Plan":
        """This plan with the datasets of a new run."""
        datasets = tuple(
            Dataset(
                path=source.file.prefix,
                identity=source.file.identity,
                sequences=(source.sequences.start, source.sequences.stop),
                tokens=source.tokens,
                weight=source.weight,
            )
            for source in sources
        )
        return replace(self, datasets=datasets)._supplied(surplus)

    def _supplied(self, surplus: float) -> "Plan":
        """Lengthens each stream that is too short for its share. An unweighted blend never repeats, so never grows."""
        if self.weights is None and len(self.datasets) > 1:
            return replace(self, datasets=tuple(replace(d, requests=d.requests or (None,)) for d in self.datasets))
        wanted = [self.stop - self.start]
        if self.weights is not None:
            wanted = [math.ceil(share * (1 + surplus)) for share in self.shares()]
        datasets = []
        for dataset, need in zip(self.datasets, wanted):
            missing = need - dataset.left(self.seq_length)
            datasets.append(replace(dataset, requests=(*dataset.requests, missing)) if missing > 0 else dataset)
        return replace(self, datasets=tuple(datasets))

    def _recut(self, consumed: int, seq_length: int) -> tuple["Plan", int]:
        """Returns this plan and its position in samples of another length: the same numbers of tokens, rounded up.

        Those samples are shuffled anew. What has been read lies all over a dataset, so long samples could avoid it only
        by joining unrelated short ones, which would teach no long context.
        """

        def count(samples: int) -> int:
            return -(-samples * self.seq_length // seq_length)

        def recut(dataset: Dataset) -> Dataset:
            requests = tuple(request and count(request) for request in dataset.requests)
            first, position = count(dataset.first), count(dataset.position)
            return replace(dataset, requests=requests, first=first, position=position, reshuffled=position > 0)

        datasets, resting = tuple(map(recut, self.datasets)), tuple(map(recut, self.resting))
        plan = replace(self, seq_length=seq_length, start=count(self.start), stop=count(self.stop))
        return replace(plan, datasets=datasets, resting=resting), count(consumed)

    def _lasting_changes(self, saved: "Plan") -> list[str]:
        """Lists the changes after which a position in a dataset's stream no longer means anything."""
        names = {"origin": "the data", "seed": "--seed", "seq_length": "--seq-length", "sampler": "--dataloader-type"}
        found = [
            f"{name} was {getattr(saved, field)} and is {getattr(self, field)}"
            for field, name in names.items()
            if getattr(saved, field) != getattr(self, field)
        ]
        ranges: dict[str, set[tuple[int, int]]] = {}
        for dataset in saved.datasets + saved.resting:
            ranges.setdefault(dataset.identity, set()).add(dataset.sequences)
        moved = [d.path for d in self.datasets if d.sequences not in ranges.get(d.identity, {d.sequences})]
        return found + [f"--split gives other sequences of {path}" for path in moved[:1]]

    def _blend_changes(self, saved: "Plan") -> list[str]:
        old, new = ([dataset.identity for dataset in plan.datasets] for plan in (saved, self))
        if old != new:
            found = [f"{d.path} is new or has other content" for d in self.datasets if d.identity not in old][:3]
            found += [f"the earlier {d.path} is gone" for d in saved.datasets if d.identity not in new][:3]
            return found or ["the datasets are listed differently"]
        if len(new) > 1 and not np.array_equal(np.array(saved.weights), np.array(self.weights)):
            return ["the blend's weights differ"]
        return []

    def resumed(
        self, saved: "Plan", consumed: int, surplus: float, *, continuing: bool, allow_change: bool, recut: bool = False
    ) -> tuple["Plan", str | None]:
        """The plan by which a run with these flags goes on from `saved`, and a log line if the order changes."""
        if recut := recut and saved.seq_length != self.seq_length:
            saved, consumed = saved._recut(consumed, self.seq_length)
        lasting = self._lasting_changes(saved)
        changes = lasting or self._blend_changes(saved)
        if recut and not lasting and (continuing or not changes) and self.sampler == "single":
            repeats = self._repeats(saved, allow_change)
            return self._continued(saved, consumed, surplus), repeats or "The data goes on at the same token count."
        if recut and not changes:
            changes = ["--dataloader-type cyclic keeps no place in samples of another length"]
        if not changes:
            if saved.start > 0 and self.stop <= saved.stop:
                datasets = tuple(replace(old, path=new.path) for old, new in zip(saved.datasets, self.datasets))
                return replace(saved, datasets=datasets), None
            # The cyclic sampler permutes the whole of a blend, whose length is the run's.
            blended = self.weights is not None or len(self.datasets) > 1
            reshuffled = self.sampler != "single" and blended and self.stop != saved.stop
            if saved.start == 0 and saved.stretches == self.stretches and not reshuffled:
                return self, None
            changes = [f"the run asks for {self.stop:,} samples where it asked for {saved.stop:,}"]
            if self.stop == saved.stop:
                changes = ["--mid-level-dataset-surplus or the use of weights differs"]
        cause = "; ".join(changes)
        can_continue = not lasting and self.sampler == "single"
        if continuing and can_continue:
            repeats = self._repeats(saved, allow_change)
            return self._continued(
                saved, consumed, surplus
            ), repeats or f"Each dataset goes on where it stood: {cause}."
        if allow_change:
            return self, f"The sample order has changed, so samples may be repeated or skipped: {cause}."
        ways = "Restore the flags, or pass"
        if can_continue:
            ways += " --continue-datasets to go on in each dataset where it stood, or"
        elif saved.seq_length != self.seq_length and self.sampler == "single":
            ways += " --extend-context to go on at the same token count, or"
        raise UserError(
            f"Resuming would change the sample order: {cause}. "
            + ("--continue-datasets cannot bridge that. " if continuing else "")
            + f"{ways} --allow-data-change to go on at sample {consumed:,} of the new order, "
            "which may repeat or skip data."
        )

    def _repeats(self, saved: "Plan", allowed: bool) -> str | None:
        """Refuses a dataset that was begun at another length, or returns a notice if the user allows it."""
        begun = {dataset.identity for dataset in saved.datasets + saved.resting if dataset.reshuffled}
        if not (again := [dataset.path for dataset in self.datasets if dataset.identity in begun]):
            return None
        cause = (
            f"{again[0]} has been read in samples of another length, which lie all over it, so samples of --seq-length "
            f"{self.seq_length} repeat some of that text and skip some that is unread."
        )
        if allowed:
            return f"{cause} Each dataset goes on at the token count where it stood."
        raise UserError(
            f"{cause} Give datasets that the run has not read, with --continue-datasets, or accept that with "
            "--allow-data-change."
        )

    def _continued(self, saved: "Plan", consumed: int, surplus: float) -> "Plan":
        known = list(saved.datasets + saved.resting)
        datasets = []
        for new in self.datasets:
            # A file that is listed twice has two streams, which keep their order.
            old = next((dataset for dataset in known if dataset.identity == new.identity), None)
            if old is None:
                datasets.append(replace(new, requests=()))
            else:
                known.remove(old)
                datasets.append(replace(new, requests=old.requests, first=old.position))
        stop = max(self.stop, consumed + 1)
        plan = replace(self, start=consumed, stop=stop, datasets=tuple(datasets), resting=tuple(known))
        return plan._supplied(surplus)
