"""Refuses a job whose ranks differ in their flags, code, tokenizer or data. Such a job would train without a word.

Ranks compare through the key-value store, since with different flags they could not even make the same process groups.
While all is well each rank reads one checksum and adds to one counter, whatever the number of ranks and datasets.
"""

import json
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from megatron.checkpoint.files import checksum
from megatron.config import Config
from megatron.config.flag import option
from megatron.data.loader import Data
from megatron.data.splits import Samples
from megatron.data.tokenizers import Tokenizer
from megatron.errors import UserError
from megatron.launch.place import Place
from megatron.watch.verdict import rank_list

Facts = Mapping[str, str]  # one that either side lacks is not compared
MOST_SHOWN = 3

# A node may have its own copy or mount of these. What they hold is compared, so here they need only be given or not.
PATHS = {
    *("data_path", "train_data_path", "valid_data_path", "test_data_path"),
    *("data_args_path", "per_split_data_args_path", "vocab_file", "merge_file", "tokenizer_model"),
    *("chat_template", "load", "save", "pretrained_checkpoint", "lora_base"),
}
# These concern one rank, and scripts work them out on each node, from its name or its clock.
LOCAL = {
    *("workers", "data_cache_path", "metrics_file", "tensorboard_dir", "overlap_trace", "flight_recorder_dump_path"),
    *("wandb_project", "wandb_exp_name", "wandb_entity", "wandb_save_dir"),
    *("profile", "profile_ranks", "use_pytorch_profiler", "exit_duration_in_mins", "nccl_communicator_config_path"),
}


@dataclass(frozen=True)
class Agreement:
    place: Place
    store: dist.Store
    timeout: timedelta

    def on_job(self, config: Config) -> None:
        """Compares the ranks' flags and software.

        Every rank must call it, and the other methods. Flags that we ignore, such as --local-rank, are not in the
        configuration.
        """
        if self.place.world_size > 1:
            self.require("flags", _flags(config), "Give every node the same flags.")
            self.require("software", _software(), "Install the same on every node, and check that each sees its GPUs.")

    def on_model(self, config: Config, tokenizer: Tokenizer) -> None:
        """Compares the ranks again, since a checkpoint may have supplied flags by now."""
        if self.place.world_size > 1:
            facts = {"size": tokenizer.size, "end of document": tokenizer.eod, "padding": tokenizer.pad}
            shown = {f"its {name}": str(value) for name, value in facts.items()}
            shown["its files' checksum"] = checksum(b"".join(path.read_bytes() for path in tokenizer.files))
            self.require("tokenizer", shown, "Copy the same tokenizer to every node.")
            self.require("model", _flags(config), "Every node must find the same checkpoint to start from.")

    def on_data(self, data: Data) -> None:
        if self.place.world_size > 1:
            self.require("data", *_datasets(data))

    def require(self, topic: str, facts: Facts, advice: str, labels: Facts | None = None) -> None:
        """Raises on every rank unless all have rank 0's facts. `labels` are this rank's own words for them."""
        store, rank = dist.PrefixStore(f"megatron/agree/{topic}", self.store), self.place.rank
        text = json.dumps(facts)
        if rank == 0:
            store.set("facts", text)
            store.set("checksum", checksum(text.encode()))
        store.wait(["checksum"], self.timeout)
        if store.get("checksum").decode() != checksum(text.encode()):
            theirs = json.loads(store.get("facts"))
            found = [
                f"{(labels or {}).get(name, name)} is {value} there and {theirs[name]} on rank 0"
                for name, value in facts.items()
                if theirs.get(name, value) != value
            ]
            if found:
                more = [f"and {len(found) - MOST_SHOWN} more"] if len(found) > MOST_SHOWN else []
                line = json.dumps([rank, socket.gethostname(), found[:MOST_SHOWN] + more])
                store.append("odd", line + "\n")  # type: ignore[attr-defined]  # PyTorch's stubs lack it
        if store.add("done", 1) == self.place.world_size:
            odd = sorted(map(json.loads, store.get("odd").splitlines())) if store.check(["odd"]) else []
            store.set("verdict", self._verdict(topic, odd, advice) if odd else "")
        store.wait(["verdict"], self.timeout)
        if verdict := store.get("verdict").decode():
            raise UserError(verdict)

    def _verdict(self, topic: str, odd: list[tuple[int, str, list[str]]], advice: str) -> str:
        rank, host, found = odd[0]
        others = f" In all, {rank_list(each[0] for each in odd)} differ from rank 0." if len(odd) > 1 else ""
        return f"Rank {rank} on {host} differs from rank 0 in its {topic}: {'; '.join(found)}.{others} {advice}"


def _flags(config: Config) -> Facts:
    def shown(name: str, value: object) -> str:
        if name in PATHS or isinstance(value, bool) or value in (None, ()):
            return "given" if value else "not given"
        return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)

    return {option(name): shown(name, value) for name, value in config.flags.items() if name not in LOCAL}


def _software() -> Facts:
    """The version's number stays the same from one commit to the next, so the source is compared."""
    facts = {
        "the device": "a GPU" if torch.cuda.device_count() else "the CPU",
        "PyTorch's version": torch.__version__.partition("+")[0],
    }
    for name, module in sorted(sys.modules.copy().items()):
        if name.partition(".")[0] in ("megatron", "domino") and (file := getattr(module, "__file__", None)):
            with suppress(OSError):
                facts[f"the checksum of {name}"] = checksum(Path(file).read_bytes())
    return facts


def _datasets(data: Data) -> tuple[Facts, str, Facts]:
    """Datasets go by their place in the blend, since their paths may differ."""
    facts, labels = {"the number of validation sets": str(len(data.valid_sets))}, {}
    valid = {f"validation set {number}": loader for number, loader in enumerate(data.valid_sets.values(), 1)}
    for part, loader in {"the training data": data.train, **valid, "the test data": data.test}.items():
        samples = loader.samples if loader else ()
        datasets = samples.plan.datasets if isinstance(samples, Samples) else ()
        facts[f"the number of files in {part}"] = str(len(datasets))
        for number, dataset in enumerate(datasets):
            for name, value in {"content": dataset.identity, "weight": dataset.weight}.items():
                facts[key := f"{part} {number} {name}"] = str(value)
                labels[key] = f"the {name} of {dataset.path} in {part}"
        facts[f"the number of samples in {part}"] = str(len(samples))
    return facts, "Copy the same files to every node, or use a folder that all share.", labels
