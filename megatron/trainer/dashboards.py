"""TensorBoard and Weights & Biases, under Megatron's names."""

import hashlib
import math
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Protocol

import torch

from megatron.config import Config
from megatron.errors import UserError
from megatron.trainer.records import Evaluation, Step

Scalars = dict[str, float]


class Board(Protocol):
    def write(self, iteration: int, samples: int, twinned: Scalars, single: Scalars) -> None:
        """TensorBoard plots `twinned` against samples too."""

    def flush(self) -> None: ...

    def close(self) -> None: ...


def require(module: str, extra: str, flag: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f"{flag} needs the {extra} package ({error}). Run `pip install {extra}`, or drop the flag."
        ) from None


class TensorBoard:
    """A restart adds an event file. It repeats any iterations since the checkpoint, with the same values.

    TensorBoard's `purge_step` would hide those, but it takes one step for all curves, and so would also erase the
    whole past of the curves that are plotted against samples.
    """

    def __init__(self, folder: str, queue: int) -> None:
        module = require("torch.utils.tensorboard", "tensorboard", "--tensorboard-dir")
        try:
            self.writer = module.SummaryWriter(folder, max_queue=queue, flush_secs=30)
        except OSError as error:
            raise UserError(f"--tensorboard-dir {folder} cannot be written ({error}). Name another folder.") from None

    def write(self, iteration: int, samples: int, twinned: Scalars, single: Scalars) -> None:
        for name, value in (twinned | single).items():
            self.writer.add_scalar(name, value, iteration)
        for name, value in twinned.items():
            self.writer.add_scalar(f"{name} vs samples", value, samples)

    def flush(self) -> None:
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    """`run_id` comes from the checkpoint, so a restart continues the same run, unless it has a new name."""

    def __init__(self, config: Config, run_id: str) -> None:
        flags = config.logging
        wandb = require("wandb", "wandb", "--wandb-project")
        folder = Path(flags.wandb_save_dir or Path(config.checkpoint.save or ".") / "wandb")
        settings = {
            key: value for part in asdict(config).values() if isinstance(part, dict) for key, value in part.items()
        }
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.run = wandb.init(
                project=flags.wandb_project,
                name=flags.wandb_exp_name,
                entity=flags.wandb_entity,
                dir=folder,
                id=hashlib.sha256(f"{run_id} {flags.wandb_exp_name}".encode()).hexdigest()[:16],
                resume="allow",
                config=settings,
                allow_val_change=True,
            )
        except (OSError, wandb.Error) as error:
            raise UserError(
                f"--wandb-project {flags.wandb_project}: {error}\nRun `wandb login`, or set WANDB_MODE=offline, "
                f"and check that {folder} can be written."
            ) from None

    def write(self, iteration: int, samples: int, twinned: Scalars, single: Scalars) -> None:
        self.run.log(twinned | single | {"samples vs steps": samples}, step=iteration)

    def flush(self) -> None:
        """Its own process writes and uploads as it goes."""

    def close(self) -> None:
        self.run.finish()


class Dashboards:
    def __init__(self, config: Config, device: torch.device, run_id: str) -> None:
        self.flags, self.world_size, self.device = config.logging, config.world_size, device
        self.boards: list[Board] = []
        if self.flags.tensorboard_dir:
            self.boards.append(TensorBoard(self.flags.tensorboard_dir, self.flags.tensorboard_queue_size))
        if self.flags.wandb_project:
            self.boards.append(WeightsAndBiases(config, run_id))

    def step(self, step: Step) -> None:
        flags = self.flags
        if not self.boards or step.iteration % flags.tensorboard_log_interval:
            return
        twinned = {
            "lm loss": None if step.skipped else step.loss,
            "learning-rate": step.lr,
            "batch-size": step.global_batch_size,
            "loss-scale": None if flags.no_log_loss_scale_to_tensorboard else step.loss_scale,
            "grad-norm": step.grad_norm if math.isfinite(step.grad_norm) else None,
            "params-norm": step.params_norm,
            "num-zeros": step.num_zeros,
            "world-size": self.world_size if flags.log_world_size_to_tensorboard else None,
        }
        single: dict[str, float | None] = {**step.extra}
        single |= {f"grad-norm/{name}": norm for name, norm in step.layer_grad_norms.items()}
        for layer, load in step.expert_load.items():
            single[f"expert-load/layer-{layer}-max-over-mean"] = max(load) * len(load) / (sum(load) or 1)
        if flags.log_timers_to_tensorboard:
            single |= {"iteration-time": step.step_time_s, "throughput": step.tflops_per_device, "mfu": step.mfu}
            single |= {"exposed-communication-time": step.exposed_comm_s, "data-wait-time": step.data_wait_s}
        if flags.log_memory_to_tensorboard:
            single["mem-max-allocated-bytes"] = step.peak_memory_bytes
            if self.device.type == "cuda":
                single["mem-reserved-bytes"] = torch.cuda.memory_reserved(self.device)
                single["mem-allocated-bytes"] = torch.cuda.memory_allocated(self.device)
        for board in self.boards:
            board.write(step.iteration, step.consumed_samples, present(twinned), present(single))

    def evaluation(self, result: Evaluation) -> None:
        name = "lm loss test" if result.part == "test" else "lm loss validation" + (result.name and f"-{result.name}")
        values = {name: result.loss}
        if self.flags.log_validation_ppl_to_tensorboard:
            values[f"{name} ppl"] = result.perplexity
        for board in self.boards:
            board.write(result.iteration, result.consumed_samples, values, {})

    def flush(self) -> None:
        for board in self.boards:
            board.flush()

    def close(self) -> None:
        for board in self.boards:
            board.close()


def present(values: dict[str, float | None]) -> Scalars:
    return {name: value for name, value in values.items() if value is not None}
