"""TensorBoard and Weights & Biases, under Megatron's names. If one fails, the run warns and goes on."""

import hashlib
import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch

from megatron.config import Config
from megatron.errors import UserError
from megatron.job.build import Progress
from megatron.reporting.records import Evaluation, Step

Scalars = dict[str, float]
UPLOAD_S = 60  # for W&B's last points. By default it waits for ever, and the job's script cannot requeue.


def require(module: str, extra: str, flag: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f"{flag} needs the {extra} package ({error}). Run `pip install {extra}`, or drop the flag."
        ) from None


class TensorBoard:
    """A restart adds an event file. It repeats any iterations since the checkpoint, with the same values.

    A run that has gone back gives other values, so it writes to a subfolder, which TensorBoard shows as another run.

    TensorBoard's `purge_step` would hide repeats, but it takes one step for all curves, and so would also erase the
    whole past of the curves that are plotted against samples.
    """

    def __init__(self, folder: str, queue: int) -> None:
        module = require("torch.utils.tensorboard", "tensorboard", "--tensorboard-dir")
        _quieten_tensorboard()
        try:
            self.writer = module.SummaryWriter(folder, max_queue=queue, flush_secs=30)
        except (OSError, UnicodeError) as error:
            raise UserError(f"--tensorboard-dir {folder} cannot be written ({error}). Name another folder.") from None

    def write(self, iteration: int, samples: int, by_samples: Scalars, others: Scalars) -> None:
        """Everything is plotted against the iteration, and `by_samples` against consumed samples too."""
        for name, value in (by_samples | others).items():
            self.writer.add_scalar(name, value, iteration)
        for name, value in by_samples.items():
            self.writer.add_scalar(f"{name} vs samples", value, samples)

    def flush(self) -> None:
        self.writer.flush()

    def close(self) -> None:
        try:
            self.writer.flush()  # closing alone does not report a failure of the writer's thread
        finally:
            self.writer.close()


def _quieten_tensorboard() -> None:
    """Hides the traceback of its writer thread. The same error is raised by our next call, and reported there."""
    previous = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        if not type(failure.thread).__module__.startswith("tensorboard."):
            previous(failure)

    threading.excepthook = hook


class WeightsAndBiases:
    """`run_id` and `branch` come from the checkpoint, so a restart continues the same run, unless it has a new name.

    W&B drops every step below a run's last. So a job resumed from an older checkpoint (a branch) is renamed.
    """

    def __init__(self, config: Config, run_id: str, branch: str) -> None:
        flags = config.logging
        name = f"{flags.wandb_exp_name}-{branch}" if branch else flags.wandb_exp_name
        wandb = require("wandb", "wandb", "--wandb-project")
        folder = Path(flags.wandb_save_dir or Path(config.checkpoint.save or ".") / "wandb")
        settings = {
            key: value for part in asdict(config).values() if isinstance(part, dict) for key, value in part.items()
        }
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.run = wandb.init(
                project=flags.wandb_project,
                name=name,
                entity=flags.wandb_entity,
                dir=folder,
                id=hashlib.sha256(f"{run_id} {name}".encode(errors="replace")).hexdigest()[:16],
                resume="allow",
                config=settings,
                allow_val_change=True,
                settings={"finish_timeout": UPLOAD_S} if hasattr(wandb.Settings(), "finish_timeout") else None,
            )
        except (OSError, wandb.Error) as error:
            raise UserError(
                f"--wandb-project {flags.wandb_project}: {error}\nRun `wandb login`, or set WANDB_MODE=offline, "
                f"and check that {folder} can be written."
            ) from None

    def write(self, iteration: int, samples: int, by_samples: Scalars, others: Scalars) -> None:
        self.run.log(by_samples | others | {"samples vs steps": samples}, step=iteration)

    def flush(self) -> None:
        """Does nothing, since W&B's own process writes and uploads as it goes."""

    def close(self) -> None:
        try:
            self.run.finish()
        except Exception:
            with suppress(Exception):
                import_module("wandb").teardown()  # or it would try at exit, with a traceback
            raise


Board = TensorBoard | WeightsAndBiases


class Dashboards:
    def __init__(
        self, config: Config, device: torch.device, run_id: str, progress: Progress, warn: Callable[[str], None]
    ) -> None:
        self.flags, self.world_size, self.device, self.warn = config.logging, config.world_size, device, warn
        self.boards: dict[str, Board] = {}
        self.failed: list[Board] = []
        wanted: dict[str, Callable[[], Board]] = {}
        if folder := self.flags.tensorboard_dir:
            place = os.path.join(folder, progress.branch) if progress.branch else folder
            wanted[f"--tensorboard-dir {folder}"] = lambda: TensorBoard(place, self.flags.tensorboard_queue_size)
        if project := self.flags.wandb_project:
            wanted[f"--wandb-project {project}"] = lambda: WeightsAndBiases(config, run_id, progress.branch)
        for name, start in wanted.items():
            try:
                self.boards[name] = start()
            except Exception as error:
                # A new run stops, so that its flags get fixed. A restart is unattended, and may have met an outage.
                if progress.iteration == 0:
                    self.close()
                    raise
                self._give_up(name, error)

    def step(self, step: Step) -> None:
        flags = self.flags
        if not self.boards or step.iteration % flags.tensorboard_log_interval:
            return
        by_samples = {
            "lm loss": None if step.skipped else step.loss,
            "learning-rate": step.lr,
            "batch-size": step.global_batch_size,
            "loss-scale": None if flags.no_log_loss_scale_to_tensorboard else step.loss_scale,
            "grad-norm": step.grad_norm if math.isfinite(step.grad_norm) else None,
            "params-norm": step.params_norm,
            "num-zeros": step.num_zeros,
            "world-size": self.world_size if flags.log_world_size_to_tensorboard else None,
        }
        others: dict[str, float | None] = {**step.extra}
        others |= {f"grad-norm/{name}": norm for name, norm in step.layer_grad_norms.items()}
        for layer, load in step.expert_load.items():
            others[f"expert-load/layer-{layer}-max-over-mean"] = max(load) * len(load) / (sum(load) or 1)
        if flags.log_timers_to_tensorboard:
            others |= {"iteration-time": step.step_time_s, "throughput": step.tflops_per_device, "mfu": step.mfu}
            others |= {"exposed-communication-time": step.exposed_comm_s, "data-wait-time": step.data_wait_s}
        if flags.log_memory_to_tensorboard:
            others["mem-max-allocated-bytes"] = step.peak_memory_bytes
            if self.device.type == "cuda":
                others["mem-reserved-bytes"] = torch.cuda.memory_reserved(self.device)
                others["mem-allocated-bytes"] = torch.cuda.memory_allocated(self.device)
        self._each(
            lambda board: board.write(step.iteration, step.consumed_samples, present(by_samples), present(others))
        )

    def evaluation(self, result: Evaluation) -> None:
        name = "lm loss test" if result.part == "test" else "lm loss validation" + (result.name and f"-{result.name}")
        values = {name: result.loss}
        if self.flags.log_validation_ppl_to_tensorboard:
            values[f"{name} ppl"] = result.perplexity
        self._each(lambda board: board.write(result.iteration, result.consumed_samples, values, {}))

    def flush(self) -> None:
        self._each(lambda board: board.flush())

    def close(self) -> None:
        for board in self.failed:
            with suppress(Exception):
                board.close()
        self._each(lambda board: board.close())

    def _each(self, call: Callable[[Board], None]) -> None:
        for name, board in list(self.boards.items()):
            try:
                call(board)
            except Exception as error:  # each library has errors of its own
                self.failed.append(self.boards.pop(name))
                self._give_up(name, error)

    def _give_up(self, name: str, error: Exception) -> None:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        self.warn(f"warning: the dashboard of {name} has failed, and the job goes on without it: {cause}")


def present(values: dict[str, float | None]) -> Scalars:
    return {name: value for name, value in values.items() if value is not None}
