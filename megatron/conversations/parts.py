"""From the data flags under --sft to the train, valid and test samples. The trainer and dump_samples share it."""

import datetime
import json
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from megatron.config.data import ChatConfig, DataConfig
from megatron.config.run import RunConfig
from megatron.conversations.chat import Chat
from megatron.conversations.packs import PackedSamples, Packs, Portion
from megatron.conversations.store import Store
from megatron.data.blend import Blend
from megatron.data.cache import IndexCache
from megatron.data.sources import PARTS, Blends, Part
from megatron.data.splits import validation_names
from megatron.errors import UserError
from megatron.spec.timetable import Timetable


def date_of_run(saved: dict[str, Any] | None) -> str:
    """Returns the day for templates that print one. A run keeps its first, so that a resume gets the same tokens."""
    with suppress(ValueError):
        return datetime.date.fromisoformat(str((saved or {}).get("date"))).isoformat()
    return datetime.date.today().isoformat()


class Conversations:
    """Tokenises and packs all that a run reads, or finds it in the cache."""

    def __init__(
        self,
        chat: Chat,
        flags: ChatConfig,
        data: DataConfig,
        timetable: Timetable,
        progress: dict[str, Any] | None = None,
    ) -> None:
        """`progress` is that of the checkpoint that the run resumes."""
        self._chat, self._flags, self._data, self._seq_length = chat, flags, data, timetable.seq_length
        self._blends, self._cache = Blends(data), IndexCache(data.data_cache_path)
        self._stores: dict[str, Store] = {}
        self.notices = self._cache.notices
        self.record = {"date": chat.settings.date}
        self.sets: dict[Part, dict[str, PackedSamples]] = {part: {} for part in PARTS}
        self.checksums: dict[str, str] = {}  # of each set's content, for ranks and resumes to compare
        self.run = timetable.run  # with --train-epochs turned into samples

        if not self.run.skip_train:
            self._add_training(timetable, progress)
        if self.run.evaluates:
            self._add_held_out("valid", timetable.eval_batch)
            self._add_held_out("test", timetable.eval_batch)
        for store in self._stores.values():
            if store.skipped:
                self.notices.append(f"warning: {store.skipped:,} bad lines of {store.name} were skipped")
        if flags.sft_tokenizer_prompt_format == "default":
            self.notices.append(
                "warning: --sft-tokenizer-prompt-format default trains the prompts too, as in Megatron. Without it, "
                "and with --tokenizer-type HuggingFaceTokenizer, only the assistant's turns are trained."
            )

    @property
    def origin(self) -> str:
        """Words for the training data, which change whenever its samples do."""
        return f"conversations with the checksum {self.checksums.get('train')} (of the files, template and --split)"

    def _portions(self, part: Part) -> list[tuple[float | None, Portion]]:
        found = []
        for weight, word, origin in self._blends.of(part):
            if word.text not in self._stores:
                cache_folder = self._data.data_cache_path
                self._stores[word.text] = Store(word.text, origin, self._chat, self._flags, cache_folder)
            store = self._stores[word.text]
            if numbers := self._blends.share_of(part, len(store)):
                found.append((weight, Portion(store, numbers)))
            elif part == "train" or self._data.split is not None:
                raise UserError(
                    f"--split {self._data.split or '969,30,1'} leaves the {part} part of {word} empty: it has "
                    f"{len(store):,} conversations. Give {part} a larger share, or 0."
                )
        return found

    def _packs(self, label: str, portions: list[Portion], seed: int) -> Packs:
        packs = Packs(portions, self._seq_length, seed, self._cache)
        line = (
            f"{label}: {packs.examples:,} conversations, of which {packs.cut:,} are cut at --seq-length "
            f"{self._seq_length} and {packs.untrained:,} are left out with nothing to train"
        )
        if not len(packs) and label.startswith("train"):
            raise UserError(f"{line}. Raise --seq-length, or check that they have answers by the assistant.")
        fill = packs.tokens / max(len(packs) * self._seq_length, 1)
        self.notices.append(f"{line}; {len(packs):,} packs, {fill:.1%} full")
        return packs

    def _samples(self, label: str, sources: list[Packs], weights: list[float], length: int, seed: int) -> PackedSamples:
        shares = np.array(weights) / sum(weights)
        content = json.dumps([[packs.identity for packs in sources], shares.tolist(), self._seq_length])
        self.checksums[label] = xxhash.xxh3_64_hexdigest(content.encode())
        blend = Blend(shares, length, str(sources[0].portions[0].store.path), self._cache)
        return PackedSamples(sources, blend, length, self._seq_length, seed)

    def _add_training(self, timetable: Timetable, progress: dict[str, Any] | None) -> None:
        if not (portions := self._portions("train")):
            raise UserError("There is no training data. Give it a share in --split, or pass --train-data-path.")
        seed, weights = self.run.seed, [weight for weight, _ in portions if weight is not None]
        if weights:
            sources = [self._packs(f"train ({each.store.name})", [each], seed) for _, each in portions]
        else:
            sources, weights = [self._packs("train", [each for _, each in portions], seed)], [1.0]
        epoch = sum(map(len, sources))
        if self.run.train_epochs is not None:
            self.run = _of_length(timetable, math.ceil(round(self.run.train_epochs * epoch, 6)))
            timetable = replace(timetable, run=self.run)
        length = max(timetable.train_samples, timetable.reach(progress))
        self.notices.append(
            f"the run takes {timetable.train_samples:,} packs: {timetable.train_samples / epoch:.2f} epochs"
        )
        self.sets["train"][""] = self._samples("train", sources, weights, length, seed)

    def _add_held_out(self, part: Part, batch: int) -> None:
        """Every evaluation reads the same packs, and none of them twice."""
        weighted = self._portions(part)
        portions = [portion for _, portion in weighted]
        sets = {"": list({id(each.store): each for each in portions}.values())} if portions else {}
        if part == "valid" and self._data.multiple_validation_sets:
            names = validation_names(self._data, [each.store.name for each in portions])
            sets = {name: [portion] for name, portion in zip(names, portions)}
        elif len(weighted) > 1 and weighted[0][0] is not None:
            self.notices.append(f"An evaluation reads each {part} file once, whatever its weight in the blend.")
        for name, members in sets.items():
            label = f"{part} ({name})" if name else part
            packs = self._packs(label, members, 0)
            length = len(packs) if self.run.full_validation else min(len(packs), self.run.eval_iters * batch)
            if length:
                self.sets[part][name] = self._samples(label, [packs], [1.0], length, 0)


def _of_length(timetable: Timetable, samples: int) -> RunConfig:
    """Returns the run with the fewest whole batches that hold so many samples."""
    run = replace(timetable.run, train_epochs=None, train_samples=samples, train_tokens=None)
    exact = replace(timetable, run=run)
    if exact.consumed_after(exact.iterations) < samples:
        samples = exact.consumed_after(exact.iterations + 1)
    return replace(timetable.run, train_epochs=None, train_samples=samples)
