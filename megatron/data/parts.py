"""Builds the samples of the train, valid and test parts from the data flags. The trainer and dump_samples share it."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron.config.data import DataConfig
from megatron.data.cache import IndexCache
from megatron.data.indexed import TokenFile
from megatron.data.plan import Plan
from megatron.data.samples import FileSamples, MockSamples
from megatron.data.sources import Part, Source, Sources
from megatron.data.tokenizers import Tokenizer
from megatron.errors import UserError


class Parts:
    """`tokenizer` is needed for mock data only; `micro_batch` and `dp_size` for the cyclic sampler only."""

    def __init__(
        self,
        config: DataConfig,
        seed: int,
        seq_length: int,
        tokenizer: Tokenizer | None,
        micro_batch: int,
        dp_size: int,
    ) -> None:
        self._config, self._seed, self._seq_length, self._tokenizer = config, seed, seq_length, tokenizer
        cyclic = f"cyclic over {dp_size} ranks with --micro-batch-size {micro_batch}"
        self._sampler = "single" if config.dataloader_type == "single" else cyclic
        self._cache = IndexCache(config.data_cache_path)
        self.notices = self._cache.notices

    @cached_property
    def _sources(self) -> Sources:
        return Sources(self._config)

    @property
    def files(self) -> list[TokenFile]:
        """Those that the parts built so far read."""
        return [] if self._config.mock_data else list(self._sources.files.values())

    def plan(self, origin: str, request: int) -> Plan:
        return Plan(origin=origin, seed=self._seed, seq_length=self._seq_length, sampler=self._sampler, stop=request)

    def resumed(self, plan: Plan, saved: dict[str, Any] | None, allow_change: bool) -> Plan:
        """`plan`, or the one that continues from a checkpoint's record. Refuses an order that changes unasked."""
        if not saved or not saved.get("consumed"):
            return plan
        plan, notice = plan.resumed(
            Plan.from_json(saved.get("plan", {})),
            saved["consumed"],
            self._config.mid_level_dataset_surplus,
            continuing=self._config.continue_datasets,
            allow_change=allow_change,
        )
        self.notices += [notice] if notice else []
        return plan

    def build(
        self, part: Part, request: int, saved: dict[str, Any] | None = None, allow_change: bool = False
    ) -> dict[str, FileSamples | MockSamples]:
        """The part's samples under the name "", or each validation set's under its own; nothing if it has no data."""
        if request == 0:
            return {}
        if self._config.mock_data:
            assert self._tokenizer is not None
            # The cyclic sampler permutes all the samples, and mock data has as many as the run asks for.
            origin = "--mock-data" if self._sampler == "single" else f"--mock-data of {request:,} samples"
            return {
                "": MockSamples(part, self.resumed(self.plan(origin, request), saved, allow_change), self._tokenizer)
            }
        sources = self._sources.of(part)
        sets = {"": sources} if sources else {}
        if part == "valid" and self._config.multiple_validation_sets:
            sets = {name: [replace(source, weight=None)] for name, source in zip(self._names(sources), sources)}
        built: dict[str, FileSamples | MockSamples] = {}
        for name, members in sets.items():
            plan = self.plan("files", request).reading(members, self._config.mid_level_dataset_surplus)
            built[name] = FileSamples(part, self.resumed(plan, saved, allow_change), members, self._cache)
        return built

    def _names(self, sources: list[Source]) -> list[str]:
        if not sources:
            raise UserError("--multiple-validation-sets has no data. Pass --valid-data-path, or a share in --split.")
        if names := list(self._config.validation_set_names):
            if len(names) != len(sources) or len(set(names)) != len(names) or "" in names:
                raise UserError(f"--validation-set-names needs {len(sources)} different names, one for each dataset.")
            return names
        names = [Path(source.file.prefix).name for source in sources]
        uses = Counter(names)
        return [name if uses[name] == 1 else f"{name}-{i}" for i, name in enumerate(names)]
