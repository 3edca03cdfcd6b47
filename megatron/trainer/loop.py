"""The training loop. Each concern has a module of its own; this one says in what order they get their turn."""

import math
import resource
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import torch

from megatron.data.loader import Loader
from megatron.diagnostics import nonfinite
from megatron.diagnostics.overlap_trace import OverlapTrace
from megatron.diagnostics.profiling import Collector, Profiler
from megatron.diagnostics.replicas import check_replicas
from megatron.diagnostics.skips import Skips
from megatron.engine.auto_split import choose_split, times_splits
from megatron.engine.step import StepResult
from megatron.job.build import Job
from megatron.optim.optimizer import Rates
from megatron.reporting import norms
from megatron.reporting.logs import Logs
from megatron.reporting.records import Evaluation
from megatron.reporting.stragglers import Vitals
from megatron.trainer.exits import REASONS, UNFINISHED_STATUS, Alarm, Exits, Order


class Loop:
    def __init__(self, job: Job, alarm: Alarm, cleanup: ExitStack) -> None:
        self.job, self.config, self.progress, self.alarm = job, job.config, job.progress, alarm
        # The last rank logs, and decides for all when to stop.
        self.logs = cleanup.enter_context(closing(Logs(job))) if job.host_group.leads else None
        self.exits = Exits(job.config, alarm.started, job.checkpoints.writes) if job.host_group.leads else None
        self.profiler = cleanup.enter_context(closing(Profiler(job.config, job.mesh.rank, job.mesh.device)))
        self.collector = cleanup.enter_context(closing(Collector(job.config.run)))
        self.trace = OverlapTrace(job.config.logging.overlap_trace, job.mesh)
        self.skips = Skips(job.config, job.engine.loss_scale.value)
        self.to_skip = frozenset(job.config.run.iterations_to_skip)
        self.finite = False  # the last iteration had a loss, and it was finite
        self.clock = time.perf_counter()  # when the current iteration began
        self.step_s = self.evaluation_s = 0.0  # how long the last of each took
        self.whole: dict[Loader, Evaluation] = {}  # the latest of --full-validation, which is not worth repeating

    def run(self) -> Order:
        """Trains, and returns the order that followed the last iteration."""
        job, progress, run = self.job, self.progress, self.config.run
        first, order = progress.iteration, Order.GO_ON
        if times_splits(self.config, job.mesh.device) and first < job.last_iteration:
            job.monitor.at(first, "training")
            progress.split = choose_split(self.config, job.mesh, job.engine, job.next_batches(), progress.split)
        if run.eval_at_start:
            self.validate(consume=False)  # so that restarts leave later evaluations as they would have been
        self.clock = time.perf_counter()
        while progress.iteration < job.last_iteration and not order.stops:
            order = self.advance()
        self.profiler.close()
        if not order.stops:
            self.validate(final=True)
            self.evaluate("test", "", job.data.test, 0, final=True)
        job.monitor.at(progress.iteration, "saving")
        job.checkpoints.finish()
        self.warn(self.skips.at_end(progress.iteration, not order.stops and job.engine.optimizer.steps == 0))
        return order

    def warn(self, lines: list[str]) -> None:
        if self.logs and lines:
            self.logs.note("\n".join(lines))

    def advance(self) -> Order:
        """An iteration, and all that is due after it."""
        signalled = self.iterate()
        if self.evaluates_at(self.progress.iteration):
            self.validate()
        order = self.agree(signalled)
        self.keep(order)
        return order

    def iterate(self) -> bool:
        """One iteration. On the last rank, returns whether any rank has had the exit signal."""
        job, progress = self.job, self.progress
        iteration, batch = progress.iteration + 1, job.timetable.batch_size(progress.consumed_train_samples)
        self.profiler.before(iteration)
        result, data_s, step_s = (None, 0.0, 0.0) if iteration in self.to_skip else self.step(iteration)
        self.finite = result is not None and math.isfinite(result.loss)
        progress.iteration = iteration
        progress.consumed_train_samples += batch
        progress.schedule_samples += batch if result and not result.skipped else 0

        job.monitor.at(iteration, "logging")
        self.collector.after(iteration)
        figures = norms.measure(self.config.logging, job.engine, job.host_group) if result else {}
        exposed_s = result.exposed_comm_s if result else 0.0
        own = Vitals(
            job.mesh.place["pp"], self.alarm.signalled, data_s, step_s - exposed_s, exposed_s, self.peak_memory()
        )
        ranks = [Vitals(*row) for row in job.host_group.gather(own)]
        began, self.clock = self.clock, time.perf_counter()
        self.step_s = self.clock - began
        if self.logs and result:
            self.logs.step(result, batch, self.step_s, ranks, **figures)
        elif self.logs:
            self.logs.note(f"iteration {iteration} is passed over, as --iterations-to-skip asks")
        if result:
            self.warn(self.skips.after(result, iteration))
        return any(vitals.signalled for vitals in ranks)

    def step(self, iteration: int) -> tuple[StepResult, float, float]:
        """The update, with the seconds spent waiting for its data and making it."""
        job, schedule, samples = self.job, self.job.schedule, self.progress.schedule_samples
        job.monitor.at(iteration, "reading data")
        start = time.perf_counter()
        batches = job.next_batches()
        read = time.perf_counter()
        job.monitor.at(iteration, "training")
        rates = Rates(schedule.learning_rate(samples), schedule.decoupled_rate(samples), schedule.weight_decay(samples))
        with self.trace.step(iteration, job.engine):
            result = job.engine.step(batches, iteration, rates)
            done = time.perf_counter()
        if nonfinite.is_fatal(result, self.config):
            job.checkpoints.poll(finite=False)
            raise nonfinite.explain(job, batches, iteration, result)
        return result, read - start, done - read

    def agree(self, signalled: bool) -> Order:
        """What follows this iteration, as the last rank sees it."""
        order, iteration = Order.GO_ON, self.progress.iteration
        if self.exits and iteration < self.job.last_iteration:
            steps = sum(map(self.samples_in, self.job.data.valid_sets.values())) / self.job.timetable.full_batch
            evaluation_s = self.evaluation_s or self.step_s * steps / 3  # forward is a third
            next_s = self.step_s + (evaluation_s if self.evaluates_at(iteration + 1) else 0)
            order = self.exits.order(iteration, signalled, next_s, self.job.save_seconds, time.time())
        return Order(self.job.host_group.share(int(order)))

    def keep(self, order: Order) -> None:
        """Compares replicas and saves, if either is due."""
        job, iteration = self.job, self.progress.iteration
        job.monitor.at(iteration, "saving")
        job.checkpoints.poll(self.finite)
        asked = order != Order.GO_ON or iteration == job.last_iteration
        due = "lasting" if asked and self.config.checkpoint.save else job.checkpoints.due(iteration)
        interval = self.config.health.check_weight_hash_across_dp_replicas_interval
        if interval and (due or iteration % interval == 0):
            check_replicas(job.engine.state(), job.host_group, job.hosts, iteration)
        if due:
            if self.logs:
                self.logs.dashboards.flush()
            job.save(lasting=due == "lasting")
            self.clock = time.perf_counter()
        if order != Order.GO_ON:
            job.checkpoints.finish()
            if self.exits and self.logs:
                self.exits.obeyed(order)
                if order.stops:
                    status = f", with status {UNFINISHED_STATUS}" if order.is_unasked(self.config.run) else ""
                    self.logs.note(f"exiting after iteration {iteration}{status}: {REASONS[order]}")

    def evaluates_at(self, iteration: int) -> bool:
        interval, start = self.config.run.eval_interval, self.config.run.start_eval_at_iter or 0
        return bool(interval and iteration % interval == 0 and iteration >= start)

    def validate(self, *, final: bool = False, consume: bool = True) -> None:
        began, run = time.perf_counter(), self.config.run
        # A score of the weights alone must not depend on how often their run has been evaluated.
        moves_on = not (run.skip_train or run.full_validation)
        for name, loader in self.job.data.valid_sets.items():
            consumed = self.progress.consumed_valid_samples if moves_on and not loader.once else 0
            self.evaluate("valid", name, loader, consumed, final)
        if consume and moves_on and self.job.data.valid_sets:
            self.progress.consumed_valid_samples += run.eval_iters * self.job.timetable.eval_batch
        self.clock = time.perf_counter()
        self.evaluation_s = self.clock - began

    def evaluate(self, part: str, name: str, loader: Loader | None, consumed: int, final: bool) -> None:
        if loader is None:
            return
        job, iteration = self.job, self.progress.iteration
        result = self.whole.get(loader)
        if result is None or result.iteration != iteration:
            job.monitor.at(iteration, "evaluation")
            self.collector.around_evaluation()
            loss, tokens = job.engine.score(loader.batches(consumed, self.samples_in(loader), job.timetable.eval_batch))
            self.collector.around_evaluation()
            result = Evaluation(iteration, self.progress.consumed_train_samples, part, name, final, loss)
            if loader.once:
                result = self.whole[loader] = replace(result, tokens=round(tokens))
        if self.logs:
            self.logs.evaluation(replace(result, final=final))

    def samples_in(self, loader: Loader) -> int:
        """How many an evaluation reads."""
        return len(loader.samples) if loader.once else self.config.run.eval_iters * self.job.timetable.eval_batch

    def peak_memory(self) -> int:
        device = self.job.mesh.device
        if device.type == "cuda":
            return torch.cuda.max_memory_allocated(device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
