"""A training job on random tokens, from the trainer's flags."""

import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from megatron.batch import Batch
from megatron.config import Config, parse
from megatron.engine.step import Engine
from megatron.engine.trials import Trials, device_name
from megatron.errors import UserError
from megatron.parallel.mesh import Mesh

# A small vocabulary leaves the time to the layers.
BASE = "--train-iters 1 --lr 0 --padded-vocab-size 256 --hidden-dropout 0 --attention-dropout 0"
DOCUMENTS_A_ROW = 8  # on average, of random lengths
NO_EFFECT = ("data", "tokenizer", "checkpoint", "logging")


def configure(flags: Sequence[str], ranks: int) -> Config:
    """Parses the benchmark's job. Of a flag that is given twice, the last counts."""
    config = parse([*BASE.split(), *flags], ranks)
    unused = {name for section in NO_EFFECT for name in vars(getattr(config, section))}
    unused |= {"input_split_dim", "input_split_count", "pair_micro_batches", "compare_splits", "dry_run"}
    if given := sorted(config.given & unused):
        raise UserError(
            f"{', '.join('--' + name.replace('_', '-') for name in given)} would do nothing: the benchmark sets the "
            "split, trains on random tokens below --padded-vocab-size and keeps no logs or checkpoints. Leave them "
            "out, or add --compare-splits to the job's own command."
        )
    return config


def build(config: Config, device: torch.device, micro_batches: int) -> Trials:
    """Builds the job, with random batches. Every rank must call it."""
    mesh = Mesh(config, device)
    model, rows = config.model, config.run.micro_batch_size
    generator = torch.Generator().manual_seed(mesh.dp.rank)
    positions = torch.arange(model.seq_length).repeat(rows, 1)
    batches = []
    for ids in torch.randint(model.vocab_size, (micro_batches, rows, model.seq_length + 1), generator=generator):
        tokens, labels, first_keys = ids[:, :-1].contiguous(), ids[:, 1:].contiguous(), None
        if config.data.masks_documents:
            starts = torch.rand(tokens.shape, generator=generator) < DOCUMENTS_A_ROW / model.seq_length
            first_keys = torch.where(starts, positions, 0).cummax(1).values
        batches.append(Batch(tokens, labels, torch.ones(tokens.shape), positions, first_keys).to(device))
    return Trials(mesh, Engine(config, mesh), batches)


def start_alone(ranks: int) -> None:
    """Makes this process rank 0 of `ranks`, with a back end that moves no data."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)


def hardware(device: torch.device) -> str:
    name, cpus = device_name(device), Path("/proc/cpuinfo")
    if device.type == "cpu":
        model = re.search(r"model name\s*: (.+)", cpus.read_text()) if cpus.exists() else None
        name = f"{model[1] if model else name}, {os.cpu_count()} cores, {torch.get_num_threads()} thread(s) a rank"
    return f"{name}; PyTorch {torch.__version__}, Python {platform.python_version()}"
