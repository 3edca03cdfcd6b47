"""Turns a step's result into a record, and hands records to every log. Only the last rank has one of these."""

import math
import sys
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import torch
from tqdm import tqdm

from megatron.engine.step import StepResult
from megatron.job.build import Job
from megatron.planner.gpus import peak_tflops
from megatron.reporting.dashboards import Dashboards
from megatron.reporting.logline import LogLine, evaluation_lines
from megatron.reporting.metrics import MetricsFile
from megatron.reporting.records import Evaluation, Step
from megatron.reporting.stragglers import Stragglers, Vitals
from megatron.spec.model import flops_per_token


class Logs:
    def __init__(self, job: Job) -> None:
        config, device, flags = job.config, job.mesh.device, job.config.logging
        self.job = job
        self.bar: tqdm[Any] | None = None
        self.line = LogLine(flags, job.last_iteration)
        self.metrics = MetricsFile(flags.metrics_file, self.note) if flags.metrics_file else None
        self.dashboards = Dashboards(config, device, job.checkpoints.run_id, job.progress, self.note)
        self.stragglers = Stragglers(job.hosts, config.health.slow_rank_factor)
        self.causal_flops = flops_per_token(config.model, config.moe, causal=True, lora=config.lora)
        self.full_flops = flops_per_token(config.model, config.moe, causal=False, lora=config.lora)
        self.peak = flags.peak_tflops or (peak_tflops(torch.cuda.get_device_name()) if device.type == "cuda" else None)
        if sys.stderr.isatty():
            self.bar = tqdm(total=job.last_iteration, initial=job.progress.iteration, leave=False, dynamic_ncols=True)

    def step(self, result: StepResult, batch: int, seconds: float, ranks: Sequence[Vitals], **statistics: Any) -> None:
        job, progress = self.job, self.job.progress
        tokens_per_s = batch * job.config.model.seq_length / seconds
        each = tokens_per_s / len(ranks) / 1e12
        slowest = max(range(len(ranks)), key=lambda rank: ranks[rank].compute_s)
        step = Step(
            iteration=progress.iteration,
            loss=result.loss,
            grad_norm=result.grad_norm,
            lr=job.schedule.learning_rate(progress.schedule_samples),
            consumed_samples=progress.consumed_train_samples,
            step_time_s=seconds,
            tokens_per_s=tokens_per_s,
            exposed_comm_s=fmean(vitals.exposed_comm_s for vitals in ranks),
            slices=result.slices,
            paired=result.paired,
            params_held=job.params_held,
            global_batch_size=batch,
            loss_scale=result.loss_scale,
            skipped=result.skipped,
            tflops_per_device=self.causal_flops * each,
            mfu=self.full_flops * each / self.peak if self.peak else None,
            data_wait_s=max(vitals.data_wait_s for vitals in ranks),
            peak_memory_bytes=int(max(vitals.peak_memory_bytes for vitals in ranks)),
            slowest_rank=slowest,
            slowest_compute_s=ranks[slowest].compute_s,
            extra=result.extra,
            **result.figures,
            **statistics,
        )
        if self.metrics:
            self.metrics.step(step)
        self.dashboards.step(step)
        self.say(self.line.add(step))
        for warning in self.stragglers.warnings(ranks):
            self.note(warning)
        if self.bar is not None:
            self.bar.set_postfix_str(f"loss {step.loss:.3f}", refresh=False)
            self.bar.update(step.iteration - self.bar.n)

    def evaluation(self, result: Evaluation) -> None:
        if self.metrics:
            self.metrics.evaluation(result)
        self.dashboards.evaluation(result)
        self.say(evaluation_lines(result))
        if math.isnan(result.loss):
            self.note(
                f"warning: the {result.part} set{result.name and ' ' + result.name} has no loss at iteration "
                f"{result.iteration}. Either every token that was drawn from it is masked (by --eod-mask-loss, or as "
                "padding: see tools/dump_samples.py), or the forward pass is not finite."
            )

    def say(self, lines: Iterable[str]) -> None:
        """Results, on stdout."""
        self._write("".join(line + "\n" for line in lines), sys.stdout)

    def note(self, line: str) -> None:
        """Progress and warnings, on stderr."""
        self._write(line + "\n", sys.stderr)

    def close(self) -> None:
        for sink in (self.bar, self.metrics, self.dashboards):
            if sink is not None:
                sink.close()

    def _write(self, text: str, stream: Any) -> None:
        if text:
            if self.bar is not None:
                self.bar.clear()
            stream.write(text)
            stream.flush()
