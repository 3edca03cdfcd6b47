"""Builds the samples of the train, valid and test splits from the data flags. The trainer and dump_samples use it."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from megatron.config.data import DataConfig
from megatron.config.run import RunConfig
from megatron.data.cache import IndexCache
from megatron.data.indexed import TokenFile
from megatron.data.plan import Plan
from megatron.data.samples import FileSamples, MockSamples, WholeFiles
from megatron.data.sources import Part, Source, Sources
from megatron.data.tokenizers import Tokenizer
from megatron.errors import UserError

Samples = FileSamples | MockSamples | WholeFiles


@dataclass(frozen=True)
class Resume:
    """What a checkpoint means for the training data. The default is a new run."""

    saved: dict[str, Any] | None = None  # what `Data.describe` gave
    allow_change: bool = False
    reach: int = 0  # `Timetable.reach`
    recut: bool = False  # --extend-context


class DataSplits:
    """`tokenizer` is needed for mock data only, and `dp_size` for the cyclic sampler only."""

    def __init__(
        self, config: DataConfig, run: RunConfig, seq_length: int, tokenizer: Tokenizer | None, dp_size: int
    ) -> None:
        self._config, self._run, self._seq_length, self._tokenizer = config, run, seq_length, tokenizer
        cyclic = f"cyclic over {dp_size} ranks with --micro-batch-size {run.micro_batch_size}"
        self._sampler = "single" if config.dataloader_type == "single" else cyclic
        self._cache = IndexCache(config.data_cache_path)
        self.notices = self._cache.notices

    @cached_property
    def _sources(self) -> Sources:
        return Sources(self._config, must_evaluate=self._run.skip_train or self._run.full_validation)

    @property
    def files(self) -> list[TokenFile]:
        """Returns the files that the datasets built so far read."""
        return [] if self._config.mock_data else list(self._sources.files.values())

    def plan(self, origin: str, request: int) -> Plan:
        seed = self._run.seed
        return Plan(origin=origin, seed=seed, seq_length=self._seq_length, sampler=self._sampler, stop=request)

    def resumed(self, planned: Callable[[int], Plan], request: int, resume: Resume) -> Plan:
        """Returns `planned(request)`, or the plan that continues from a checkpoint.

        Refuses an order that changes unasked.
        """
        plan, notice = self._long_enough(planned, request, resume)
        self.notices += [notice] if notice else []
        return plan

    def _long_enough(self, planned: Callable[[int], Plan], request: int, resume: Resume) -> tuple[Plan, str | None]:
        """The flags' own request has the first turn, since asking for more can change the order."""
        if resume.reach <= request or self._sampler != "single":
            return self._continuing(planned(request), resume)
        with suppress(UserError):
            plan, notice = self._continuing(planned(request), resume)
            if plan.end >= resume.reach:
                return plan, notice
        longer = planned(resume.reach)
        if resume.saved or longer.stretches == planned(request).stretches:
            return self._continuing(longer, resume)
        # Megatron's checkpoints have no record to continue from.
        cause = f"after larger batches, the run ends at sample {resume.reach:,}, and its data at {request:,}"
        if resume.allow_change:
            return longer, f"The sample order has changed, so samples may be repeated or skipped: {cause}."
        raise UserError(
            f"The training data would run out: {cause}. Give --train-samples {request} in place of --train-iters, "
            "or pass --allow-data-change to go on in a new order, which may repeat or skip data."
        )

    def _continuing(self, plan: Plan, resume: Resume) -> tuple[Plan, str | None]:
        if not resume.saved or not resume.saved.get("consumed"):
            return plan, None
        return plan.resumed(
            Plan.from_json(resume.saved.get("plan", {})),
            resume.saved["consumed"],
            self._config.mid_level_dataset_surplus,
            continuing=self._config.continue_datasets,
            allow_change=resume.allow_change,
            recut=resume.recut,
        )

    def build(self, part: Part, request: int, resume: Resume, whole: bool = False) -> dict[str, Samples]:
        """The part's samples under the name "", or each validation set's under its own; nothing if it has no data.

        `whole` is for --full-validation.
        """
        if request == 0:
            return {}
        resume = resume if part == "train" else Resume()
        if self._config.mock_data:
            assert self._tokenizer is not None
            # The cyclic sampler permutes all the samples, and mock data has as many as the run asks for.
            origin = "--mock-data" if self._sampler == "single" else f"--mock-data of {request:,} samples"
            return {"": MockSamples(part, self.resumed(partial(self.plan, origin), request, resume), self._tokenizer)}
        sources = self._sources.of(part)
        sets = {"": sources} if sources else {}
        if part == "valid" and self._config.multiple_validation_sets:
            names = validation_names(self._config, [source.file.prefix for source in sources])
            sets = {name: [replace(source, weight=None)] for name, source in zip(names, sources)}
        if whole:
            return {name: self._whole(part, members) for name, members in sets.items()}
        return {
            name: FileSamples(
                part, self.resumed(partial(self._reading, members), request, resume), members, self._cache
            )
            for name, members in sets.items()
        }

    def _whole(self, part: Part, sources: list[Source]) -> WholeFiles:
        distinct = list({id(source.file): replace(source, weight=None) for source in sources}.values())
        if len(sources) > 1 and (len(distinct) < len(sources) or sources[0].weight is not None):
            self.notices.append(f"--full-validation reads each {part} file once, whatever its weight in the blend.")
        if part == "valid" and self._config.data_path and self._config.split is None:
            self.notices.append("--full-validation reads the shares of --split 969,30,1; --valid-data-path reads all.")
        return WholeFiles(self._reading(distinct, 1), distinct)

    def _reading(self, sources: list[Source], request: int) -> Plan:
        return self.plan("files", request).reading(sources, self._config.mid_level_dataset_surplus)


def validation_names(config: DataConfig, paths: list[str]) -> list[str]:
    """Returns a name for each of --multiple-validation-sets."""
    if not paths:
        raise UserError("--multiple-validation-sets has no data. Pass --valid-data-path, or a share in --split.")
    if names := list(config.validation_set_names):
        if len(names) != len(paths) or len(set(names)) != len(names) or "" in names:
            raise UserError(f"--validation-set-names needs {len(paths)} different names, one for each dataset.")
        return names
    names = [Path(path).name for path in paths]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name}-{i}" for i, name in enumerate(names)]
