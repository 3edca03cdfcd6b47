"""The trainer's data: a loader for each part, which hands over one rank's micro-batches of a global batch.

A loader has no position; it is asked for the batch that follows a count of consumed samples. While the step runs, a
thread reads the batch that would come next into pinned memory, from where it is copied to the device without a
synchronisation. If another batch is asked for instead, that one is read on the spot.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

import torch

from megatron.batch import Batch
from megatron.config import Config
from megatron.data.collate import Collator, check_ids
from megatron.data.plan import Plan
from megatron.data.sampler import Sampler
from megatron.data.samples import FileSamples, MockSamples
from megatron.data.separators import check_document_ends, pad_is_separator
from megatron.data.sources import PARTS, Part
from megatron.data.splits import DataSplits, Resume, Samples
from megatron.data.tokenizers import Tokenizer
from megatron.errors import UserError
from megatron.parallel.host_group import HostGroup

T = TypeVar("T")


class MapDataset(Protocol):
    """An item is `seq_length + 1` ids, or a dict of `tokens`, `labels` and perhaps more; see collate.py."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class Prepared(Protocol):
    """Samples that another package has made from the data flags. Their labels alone say what is trained."""

    notices: list[str]
    record: dict[str, Any]  # for the checkpoint

    @property
    def sets(self) -> Mapping[Part, Mapping[str, MapDataset]]: ...
    @property
    def origin(self) -> str: ...  # words for the training data, which change whenever its samples do


class Loader:
    def __init__(
        self,
        part: Part,
        samples: MapDataset,
        sampler: Sampler,
        collate: Collator,
        dp_rank: int,
        device: torch.device,
        once: bool = False,
    ) -> None:
        """With `once`, samples past the end only fill a batch, and have no part in the loss."""
        self.part, self.samples, self.sampler, self.once = part, samples, sampler, once
        self._collate, self._dp_rank, self._device = collate, dp_rank, device
        self._reader = ThreadPoolExecutor(1, f"data-{part}")
        self._ahead: tuple[tuple[int, int], Future[list[Batch]]] | None = None

    @property
    def first(self) -> int:
        """The earliest sample that can be taken: those before a change of the data are gone."""
        return self.samples.plan.start if isinstance(self.samples, Samples) else 0

    def batches(self, consumed: int, count: int, global_batch: int) -> Iterator[Batch]:
        """This rank's micro-batches of `count` samples, rounded up so that all ranks have equally many."""
        round_size = self.sampler.micro_batch * self.sampler.dp_size
        for done in range(0, count, global_batch):
            yield from self.take(consumed + done, global_batch)[: -(-(count - done) // round_size)]

    def take(self, consumed: int, global_batch: int) -> list[Batch]:
        """This rank's micro-batches of the `global_batch` samples that follow the first `consumed`."""
        ahead, self._ahead = self._ahead, None
        if ahead is not None and ahead[0] == (consumed, global_batch):
            reading = ahead[1]
        else:
            reading = self._reader.submit(self._read, consumed, global_batch)
        following = (consumed + global_batch, global_batch)
        self._ahead = (following, self._reader.submit(self._read, *following))
        # An error in a batch that was read ahead surfaces here, so only if the run gets that far.
        return [batch.to(self._device) for batch in reading.result()]

    def _read(self, consumed: int, global_batch: int) -> list[Batch]:
        length = len(self.samples)
        if self.part == "train" and self.sampler.kind == "single" and consumed + global_batch > length:
            raise UserError(
                f"The training data ends at sample {length:,}, and this batch needs {consumed + global_batch:,}. "
                "Set --train-samples to the run's length in samples."
            )
        batches = []
        for indices in self.sampler.micro_batches(consumed, global_batch, self._dp_rank):
            # A resumed run may evaluate more often than was planned for, so evaluation wraps around.
            new = torch.tensor([index < length for index in indices])
            indices = [index % length for index in indices]
            batch = self._collate([self.samples[i] for i in indices], [f"{self.part} sample {i}" for i in indices])
            if self.once:
                batch = replace(batch, loss_mask=batch.loss_mask * new[:, None])
            if self._device.type == "cuda":
                # A thread starts on device 0, where pinning would open a second context.
                with torch.cuda.device(self._device):
                    batch = batch.map(torch.Tensor.pin_memory)
            batches.append(batch)
        return batches

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._ahead = None


class Data:
    """Builds or opens the indexes of all parts, and refuses at once whatever would fail later.

    `requested` has the train, valid and test samples that the run will use. `saved` is what `describe` gave for the
    checkpoint that is being resumed, and `reach` the sample at which that run will end. `datasets` are the user's own
    for the three parts, in place of the data flags.
    Nothing here communicates; `in_turns` keeps all ranks from building the same indexes at once.
    """

    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer,
        requested: Sequence[int],
        *,
        dp_rank: int,
        dp_size: int,
        device: torch.device,
        saved: dict[str, Any] | None = None,
        reach: int = 0,
        datasets: Sequence[MapDataset | None] | None = None,
        prepared: Prepared | None = None,
    ) -> None:
        self._config, self._dp_rank, self._dp_size, self._device = config, dp_rank, dp_size, device
        self._saved, self._prepared = saved or {}, prepared
        data = config.data
        splits = DataSplits(data, config.run, config.model.seq_length, tokenizer, dp_size)
        self.notices = splits.notices
        if prepared is not None:
            tokenizer = replace(tokenizer, pad=None)
        elif data.train_on_pad_token:
            if tokenizer.pad is None:
                self.notices.append("--train-on-pad-token has no effect: the tokenizer has no pad token of its own.")
            tokenizer = replace(tokenizer, pad=None)
        own_positions = (datasets is not None or prepared is not None) and bool(config.model.rope_kind)
        limit = _id_limit(config, tokenizer)
        self._collate = Collator(data, config.model.seq_length, tokenizer, limit, own_positions)

        sets: dict[Part, dict[str, MapDataset]] = {part: {} for part in PARTS}
        self._plan: Plan | None = None
        resume = Resume(saved, config.checkpoint.allow_data_change, reach, config.checkpoint.extend_context)
        if prepared is not None:
            sets = {part: dict(prepared.sets[part]) for part in PARTS}
            self.notices += prepared.notices
            if sets["train"]:
                self._plan = splits.resumed(partial(splits.plan, prepared.origin), requested[0], resume)
        elif datasets is None:
            for part, request in zip(PARTS, requested):
                sets[part] |= splits.build(part, request, resume, self._once(part))
            if isinstance(train := sets["train"].get(""), FileSamples | MockSamples):
                self._plan = train.plan
            for file in splits.files:
                check_ids(file.probe, tokenizer, limit, f"{file.prefix}.bin")
            check_document_ends(splits.files, tokenizer, config)
            self._collate.pad_is_separator = found = pad_is_separator(splits.files, tokenizer)
            if prefixes := [prefix for prefix, separates in found.items() if separates]:
                self.notices.append(
                    f"{prefixes[0]}.bin parts its documents with the pad id {tokenizer.pad}, so there it is read and "
                    "learned like any other token. Megatron would read it as id 0."
                )
        else:
            if data.given_sources:
                raise UserError(f"{data.given_sources[0]} cannot be used together with your own datasets. Drop it.")
            if not isinstance(datasets, Sequence) or len(datasets) > len(PARTS) or not all(map(_fits, datasets)):
                raise UserError("datasets must be (train, valid, test), and each be None or have len() and indexing.")
            for part, request, dataset in zip(PARTS, requested, datasets):
                sets[part] |= {"": dataset} if dataset is not None and request else {}
            if len(own := sets["train"].get("", ())):  # a tensor or an array has no truth value
                self._plan = splits.resumed(
                    partial(splits.plan, f"a dataset of {len(own):,} samples"), requested[0], resume
                )
            for part in PARTS[1:]:  # these may not be read until the run's end
                if len(held_out := sets[part].get("", ())):
                    self._collate([held_out[0]], [f"{part} sample 0"])
        if requested[0] and not sets["train"]:
            raise UserError("There is no training data. Give it a share in --split, or pass --train-data-path.")
        if (config.run.skip_train or config.run.full_validation) and not (sets["valid"] or sets["test"]):
            flag = "--full-validation" if config.run.full_validation else "--skip-train"
            raise UserError(f"{flag} has no data to evaluate. Pass --valid-data-path, or give it a share in --split.")

        loaders = {
            part: {name: self._loader(part, samples, request) for name, samples in sets[part].items()}
            for part, request in zip(PARTS, (max(requested[0], reach), *requested[1:]))
        }
        self.train, self.test = loaders["train"].get(""), loaders["test"].get("")
        self.valid_sets = loaders["valid"]

    def _once(self, part: Part) -> bool:
        return (self._config.run.full_validation or self._prepared is not None) and part != "train"

    def _loader(self, part: Part, samples: MapDataset, request: int) -> Loader:
        once, micro_batch = self._once(part), self._config.run.micro_batch_size
        kind = "single" if once else self._config.data.dataloader_type
        need = request if kind == "single" else micro_batch * self._dp_size
        ours = isinstance(samples, FileSamples | MockSamples)
        if len(samples) < (need if ours or part == "train" or kind == "cyclic" else 1):
            fixes = ["shorten the run" if part == "train" else "lower --eval-iters", "pass --dataloader-type cyclic"]
            if ours:
                fixes.insert(0, "put a weight before each prefix (a blend without weights never repeats data)")
            fix = ", or ".join(fixes) if kind == "single" else "add data"
            raise UserError(
                f"The {part} data would run out: it has {len(samples):,} samples, and the run needs {need:,}. "
                f"To go on, {fix}."
            )
        sampler = Sampler(kind, len(samples), micro_batch, self._dp_size)
        return Loader(part, samples, sampler, self._collate, self._dp_rank, self._device, once)

    def describe(self, consumed: int) -> dict[str, Any]:
        """Returns the checkpoint's record, as JSON: what fixes the training order, and where each dataset stands."""
        if self._plan is None or self.train is None:
            return self._saved
        plan = self._plan
        if isinstance(self.train.samples, FileSamples):
            positions = self.train.samples.positions(consumed)
            plan = replace(plan, datasets=tuple(replace(d, position=at) for d, at in zip(plan.datasets, positions)))
        return {"consumed": consumed, "plan": plan.to_json(), **(self._prepared.record if self._prepared else {})}

    def close(self) -> None:
        for loader in (self.train, self.test, *self.valid_sets.values()):
            if loader is not None:
                loader.close()


def _id_limit(config: Config, tokenizer: Tokenizer) -> int:
    """Returns one more than the largest id that the data may have."""
    flags, data, rows = config.tokenizer, config.data, config.model.vocab_size
    if config.checkpoint.allow_tokenizer_change:
        return rows
    # Older releases of Megatron end a document with the id after NullTokenizer's last. Only the masks must know that.
    masks = data.eod_mask_loss or data.reset_attention_mask or data.reset_position_ids
    if flags.tokenizer_type == "NullTokenizer" and flags.null_tokenizer_eod_id is None and not masks:
        return min(tokenizer.size + 1, rows)
    return tokenizer.size


def _fits(dataset: object) -> bool:
    return dataset is None or (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__"))


def in_turns(peers: HostGroup, hosts: Sequence[str], build: Callable[[], T]) -> T:
    """Rank 0 calls `build`, then the first rank of each other host, then the rest. Every rank must call it.

    Each finds the earlier ones' caches if it shares their disk, so an index is built once per disk and not once per
    rank. A `UserError` on any rank is raised on all of them.
    """
    if peers.size == 1:
        return build()
    rank = peers.rank
    own_turn = 0 if rank == 0 else 1 if hosts.index(hosts[rank]) == rank else 2
    built: list[T] = []
    for turn in range(3):
        failure = ""
        if turn == own_turn:
            try:
                built.append(build())
            except UserError as error:
                failure = str(error) if rank == 0 else f"On rank {rank} ({hosts[rank]}): {error}"
        if first := peers.first(failure):
            raise UserError(first)
    return built[0]
