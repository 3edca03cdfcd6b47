"""Finds where a NaN or an infinity came from.

Watching every layer in every step would be slow. But a step that is not finite changes no weight, and dropout
follows from the iteration, so the same step can be run once more, with a probe on each layer's output.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from domino import Step
from megatron.batch import Batch
from megatron.config import Config
from megatron.engine.step import Engine, StepResult
from megatron.errors import UserError
from megatron.job.build import Job
from megatron.model.residual_stream import ResidualStream, value
from megatron.parallel.shards import Shard
from megatron.spec.weights import Layer
from megatron.watch.verdict import rank_list

Finding = tuple[Layer, str]  # of a tensor that is not finite
Findings = dict[str, list[Finding]]  # for each of weights, outputs and gradients


def is_fatal(result: StepResult, config: Config) -> bool:
    """Overflows are normal under a dynamic loss scale. There, only a non-finite loss at the minimum scale is fatal."""
    if result.finite or config.health.no_check_for_nan_in_loss_and_grad:
        return False
    if config.compute.fp16 and config.optimizer.loss_scale is None:
        return not math.isfinite(result.loss) and result.loss_scale <= config.optimizer.min_loss_scale
    return True


def explain(job: Job, batches: Sequence[Batch], iteration: int, result: StepResult) -> UserError:
    """Returns an error that explains the NaN or infinity, the same on every rank. Every rank must call it."""
    engine = job.engine
    what = f"loss is {result.loss}" if not math.isfinite(result.loss) else f"gradient norm is {result.grad_norm}"
    fault = f"The {what} at iteration {iteration}, and the update was not applied."
    if job.config.health.rerun_mode == "disabled":
        return UserError(f"{fault} Without --rerun-mode disabled, the step is run again to find the cause.")
    own = {"weights": _nonfinite(engine.state()["weight"]), "outputs": _probe(engine, batches, iteration)}
    own["gradients"] = _nonfinite(engine.gradients())
    # As a rule all gradients are affected, and only the first in its pass's order is named.
    firsts = {kind: sorted(found, reverse=kind == "gradients")[:1] for kind, found in own.items()}
    ranks = job.host_group.collect(firsts)
    cause = job.host_group.share(_cause(ranks, job.hosts, iteration) if ranks else "")
    return UserError(f"{fault} {cause}")


def _nonfinite(shards: Iterable[Shard]) -> list[Finding]:
    return [(shard.layer, shard.name) for shard in shards if not shard.tensor.isfinite().all()]


def _probe(engine: Engine, batches: Sequence[Batch], iteration: int) -> list[Finding]:
    """Runs both passes again, and returns the units whose output is not finite."""
    seen: list[tuple[str, Tensor]] = []

    def watched(name: str, module: nn.Module, inputs: object, step: Any) -> Step[Tensor | ResidualStream]:
        output = step if isinstance(step, Tensor) else (yield from step)  # a user's block need not yield
        seen.append((name, value(output).detach().isfinite().all()))
        return output

    with engine.graphs.paused(), ExitStack() as hooks:
        for name, unit in engine.model.units.items():
            hooks.enter_context(unit.register_forward_hook(partial(watched, name)))
        engine.backward(batches, iteration)
    return [(engine.model.places[name], name) for name, finite in seen if not finite]


def _cause(ranks: Sequence[Findings], hosts: Sequence[str], iteration: int) -> str:
    def first(kind: str, backward: bool = False) -> tuple[str, str, str] | None:
        names = sorted({name for found in ranks for name in found[kind]})
        if not names:
            return None
        name = names[-1 if backward else 0]
        holders = [rank for rank, found in enumerate(ranks) if name in found[kind]]
        return name[0].name, name[1], rank_list(holders) + (f" on {hosts[holders[0]]}" if len(holders) == 1 else "")

    if weights := first("weights"):
        return (
            f"The first layer with a non-finite value is {weights[0]}: the weight {weights[1]}, on "
            f"{weights[2]}. Start again from the last checkpoint. If it recurs, lower --lr, or suspect that device."
        )
    advice = (
        f"See the batch with `tools/dump_samples.py --iteration {iteration}`. To go on from the last checkpoint, add "
        f"--iterations-to-skip {iteration}; if it recurs, lower --lr, or use --bf16 in place of --fp16."
    )
    if outputs := first("outputs"):
        return f"The first layer with a non-finite value is {outputs[0]}: its output, on {outputs[2]}. {advice}"
    if gradients := first("gradients", backward=True):
        return (
            f"The forward pass is finite. The first layer with a non-finite value in backward is "
            f"{gradients[0]}: the gradient of {gradients[1]}. {advice}"
        )
    return (
        "Run again, the step has only finite values. Either the gradients are too large to square (lower --lr), "
        "or a device is faulty: run tools/selfcheck.py, and start again from the last checkpoint."
    )
