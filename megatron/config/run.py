"""How long a run lasts, how its rates move, what it reports and how it is watched."""

import re
import signal
from dataclasses import dataclass
from typing import Literal

from megatron.config.effects import ORDER
from megatron.config.flag import flag, option

LARGEST_BATCH = 2**24
LENGTHS = ("train_iters", "train_samples", "train_epochs")
PLANNING = (
    "gpu_memory",
    "host_memory",
    "gpu",
    "cluster_file",
    "gpus_per_node",
    "intra_node_bandwidth",
    "inter_node_bandwidth",
    "plan_file",
)
SUFFIXES = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def parse_batch_steps(text: str) -> tuple[tuple[int, int], ...]:
    """Reads a text such as '0:16 2.4B:320' as (tokens, batch size) pairs."""
    steps = []
    for entry in re.split(r"\s*,\s*|\s+", text.strip().removesuffix(",").strip()):
        threshold, _, size = entry.upper().partition(":")
        scale = SUFFIXES.get(threshold[-1:], 1)
        try:
            steps.append((int(float(threshold[:-1] if scale > 1 else threshold) * scale), int(size)))
        except (ValueError, OverflowError):
            raise ValueError(f"{entry!r} is not TOKENS:SIZE, as in '0:16 2.4B:320'") from None
    steps.sort()
    if not steps or steps[0][0] != 0 or len(dict(steps)) < len(steps) or min(size for _, size in steps) < 1:
        raise ValueError("give distinct thresholds that start at 0, and sizes of 1 or more, as in '0:16 2.4B:320'")
    if max(size for _, size in steps) > LARGEST_BATCH:
        raise ValueError(f"its sizes must be at most {LARGEST_BATCH:,}")
    return tuple(steps)


def parse_signal(text: str) -> int:
    """SIGTERM, term and 15 are one signal."""
    name = "SIG" + text.upper().removeprefix("SIG")
    number = int(text) if text.isdecimal() else signal.Signals.__members__.get(name)
    if number not in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        raise ValueError("use SIGTERM, SIGINT, SIGHUP, SIGUSR1 or SIGUSR2")
    return int(number)


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Batches, length and evaluation"""

    micro_batch_size: int = flag(
        help="Samples that a rank takes in one pass.", aliases=("--batch-size",), least=1, most=LARGEST_BATCH
    )
    global_batch_size: int | None = flag(
        None, "Samples in an update. Default: one micro-batch per data-parallel rank.", least=1, most=LARGEST_BATCH
    )
    rampup_batch_size: tuple[int, int, int] | None = flag(
        None, "START STEP SAMPLES: grow the batch from START to its full size, by STEP, over SAMPLES.", least=0
    )
    step_batch_size_schedule: tuple[tuple[int, int], ...] | None = flag(
        None, "Batch sizes from given token counts on, as in '0:16 2.4B:320'.", parse=parse_batch_steps
    )
    seed: int = flag(1234, "Fixes initial weights, sample order and dropout.", ORDER, least=0, below=2**32)
    train_iters: int | None = flag(None, "Length of the run, in iterations.", least=0)
    train_samples: int | None = flag(None, "Length of the run, in samples.", least=1)
    train_epochs: float | None = flag(
        None, "With --sft: length of the run, in passes over the conversations.", above=0, most=10**6
    )
    train_tokens: int | None = flag(None, "Stop once this many tokens are consumed, if that comes first.", least=1)
    iterations_to_skip: tuple[int, ...] = flag((), "Pass over these iterations' batches without an update.", least=1)
    skip_train: bool = flag(
        False, "Only evaluate. It needs no training flags, and the checkpoint can give the model's."
    )
    full_validation: bool = flag(False, "Evaluate on every token of the validation and test data, once.")
    eval_iters: int = flag(100, "Global batches in an evaluation; 0 or -1 turns evaluation off.", least=-1)
    eval_interval: int | None = flag(None, "Iterations between evaluations. Default: only at the end.", least=1)
    eval_global_batch_size: int | None = flag(
        None, "Samples in an evaluation batch. Default: the full training batch.", least=1, most=LARGEST_BATCH
    )
    start_eval_at_iter: int | None = flag(None, "No periodic evaluation before this iteration.", least=0)
    eval_at_start: bool = flag(False, "Also evaluate before the first step.")
    exit_interval: int | None = flag(None, "Save and stop when the iteration is a multiple of this.", least=1)
    exit_duration_in_mins: float | None = flag(
        None, "Save and stop in time to be done this long after start-up.", least=0
    )
    exit_signal_handler: bool = flag(False, "Save and stop when any rank gets --exit-signal.")
    exit_signal: int = flag(int(signal.SIGTERM), "The signal of --exit-signal-handler.", parse=parse_signal)
    manual_gc: bool = flag(False, "Collect Python's garbage at the same iterations on every rank.")
    manual_gc_interval: int = flag(0, "Iterations between those collections; 0 means only around evaluations.", least=0)
    no_manual_gc_eval: bool = flag(False, "No collection around evaluations.", aliases=("--disable-manual-gc-eval",))
    dry_run: bool = flag(False, "Check the flags and print the plan, on one CPU, without data.")
    world_size: int | None = flag(None, "Ranks that --dry-run plans for.", least=1)
    gpu_memory: float | None = flag(
        None, "With --dry-run: list the layouts that fit this many GiB a GPU, fastest first.", above=0
    )
    host_memory: float | None = flag(
        None, "With --dry-run: the host's GiB for each GPU, for layouts that offload. Default: twice a GPU's.", least=0
    )
    gpu: str | None = flag(
        None, "With --dry-run: the GPU that it plans for, such as A100 or 'RTX 4090'. Default: H100."
    )
    cluster_file: str | None = flag(None, "In place of --gpu: the speeds that tools/selfcheck.py has measured.")
    gpus_per_node: int | None = flag(
        None, "With --dry-run: GPUs that the faster link joins. Default: by --gpu.", least=1, most=4096
    )
    intra_node_bandwidth: float | None = flag(
        None, "With --dry-run: bus bandwidth in a node, in GB/s. Default: by --gpu.", least=0.001
    )
    inter_node_bandwidth: float | None = flag(None, "The same between nodes, for each GPU.", least=0.001)
    plan_file: str | None = flag(None, "With --dry-run: write the step's time, its peak and the layouts here, as JSON.")
    compare_splits: bool = flag(False, "Time this job under each split and with communication off, then exit.")

    def __post_init__(self) -> None:
        object.__setattr__(self, "eval_iters", max(self.eval_iters, 0))

    @property
    def runs_backward(self) -> bool:
        return self.compare_splits or not self.skip_train

    @property
    def saves(self) -> bool:
        """A job that does not train leaves --save alone, since the training job may be writing there."""
        return not (self.skip_train or self.compare_splits)

    @property
    def evaluates(self) -> bool:
        return self.full_validation or self.eval_iters > 0

    def full_batch(self, data_parallel: int) -> int:
        """The global batch once any schedule has run its course. Iteration counts become samples by this."""
        if self.step_batch_size_schedule:
            return self.step_batch_size_schedule[-1][1]
        return self.global_batch_size or self.micro_batch_size * data_parallel

    def batch_problems(self, data_parallel: int) -> list[str]:
        """Every batch that the run will use must be whole micro-batches on every data-parallel rank."""
        sizes = [
            ("--global-batch-size", self.global_batch_size),
            ("--eval-global-batch-size", self.eval_global_batch_size),
        ]
        sizes += [("--rampup-batch-size", size) for size in (self.rampup_batch_size or ())[:2]]
        sizes += [("--step-batch-size-schedule", size) for _, size in self.step_batch_size_schedule or ()]
        unit = self.micro_batch_size * data_parallel
        return [
            f"{name} {size} is not a multiple of --micro-batch-size {self.micro_batch_size} x {data_parallel} "
            f"data-parallel ranks; the nearest is {max(1, round(size / unit)) * unit}."
            for name, size in dict.fromkeys(sizes)
            if size and unit > 0 and size % unit
        ]

    def problems(self) -> list[str]:
        found = []
        lengths = [option(name) for name in LENGTHS if getattr(self, name) is not None]
        if len(lengths) > 1:
            found.append(f"{lengths[0]} and {lengths[1]} both set the run's length; keep one.")
        if not (lengths or self.train_tokens or self.skip_train):
            found.append("The run has no length; give --train-iters or --train-samples, or with --sft, --train-epochs.")
        if self.step_batch_size_schedule and (self.global_batch_size or self.rampup_batch_size):
            other = "--global-batch-size" if self.global_batch_size else "--rampup-batch-size"
            found.append(f"--step-batch-size-schedule and {other} both set the batch size; keep one.")
        elif self.rampup_batch_size:
            start, step, samples = self.rampup_batch_size
            growth = (self.global_batch_size or 0) - start
            if min(start, step) < 1 or growth < 0 or growth % step:
                found.append(
                    f"--rampup-batch-size {start} {step} {samples} must reach --global-batch-size from its first "
                    "number in whole steps of its second."
                )
            if self.train_iters is not None:
                found.append("--rampup-batch-size counts samples; give --train-samples in place of --train-iters.")
        if self.world_size is not None and not self.dry_run:
            found.append("--world-size is for --dry-run; a real run takes its size from the launcher.")
        for name in PLANNING:
            if getattr(self, name) is not None and not self.dry_run:
                found.append(
                    f"{option(name)} is for --dry-run, which plans a job without running it; add that, or drop it."
                )
        if self.gpu and self.cluster_file:
            found.append("--gpu and --cluster-file both describe the GPUs; keep one.")
        if self.skip_train and not self.evaluates:
            found.append("--skip-train with --eval-iters 0 leaves nothing to do; drop one.")
        return found


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    """Learning rate and weight decay"""

    lr: float = flag(help="Peak learning rate.", least=0)
    min_lr: float = flag(0.0, "Learning rate at the end of the decay.", least=0)
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = flag("linear", "Its shape.")
    lr_decay_iters: int | None = flag(None, "Iteration at which the decay ends. Default: the last.", least=1)
    lr_decay_samples: int | None = flag(None, "The same in samples.", least=1)
    lr_decay_tokens: int | None = flag(None, "The same in tokens.", least=1)
    lr_warmup_iters: int = flag(0, "Iterations of linear warmup.", least=0)
    lr_warmup_samples: int = flag(0, "The same in samples.", least=0)
    lr_warmup_tokens: int | None = flag(None, "The same in tokens.", least=0)
    lr_warmup_fraction: float | None = flag(
        None, "The same as a share of the decay's length.", aliases=("--warmup",), least=0, below=1
    )
    lr_warmup_init: float = flag(0.0, "Learning rate at which the warmup starts.", least=0)
    lr_wsd_decay_iters: int | None = flag(None, "Iterations of the final anneal of WSD.", least=1)
    lr_wsd_decay_samples: int | None = flag(None, "The same in samples.", least=1)
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = flag("exponential", "Its shape.")
    decoupled_lr: float | None = flag(
        None, "Peak learning rate of the token embedding and the output weights.", least=0
    )
    decoupled_min_lr: float | None = flag(None, "Their final learning rate. Default: --min-lr.", least=0)
    weight_decay: float = flag(0.01, "Decay of matrices; biases and norms have none.", least=0)
    weight_decay_incr_style: Literal["constant", "linear", "cosine"] = flag("constant", "How weight decay moves.")
    start_weight_decay: float | None = flag(None, "Where it starts, when it moves.", least=0)
    end_weight_decay: float | None = flag(None, "Where it ends.", least=0)

    def problems(self) -> list[str]:
        found = []
        for low, high in (("min_lr", "lr"), ("lr_warmup_init", "lr"), ("decoupled_min_lr", "decoupled_lr")):
            if getattr(self, high) is not None and (getattr(self, low) or 0) > getattr(self, high):
                found.append(f"{option(low)} {getattr(self, low)} needs a {option(high)} at least as large.")
        for stem in ("lr_decay", "lr_warmup", "lr_wsd_decay"):
            given = [f"{stem}_{unit}" for unit in ("iters", "samples", "tokens", "fraction")]
            given = [option(name) for name in given if getattr(self, name, None)]
            if len(given) > 1:
                found.append(f"{' and '.join(given)} set the same length; keep one.")
        if self.lr_decay_style == "WSD" and not (self.lr_wsd_decay_iters or self.lr_wsd_decay_samples):
            found.append("--lr-decay-style WSD needs --lr-wsd-decay-iters or --lr-wsd-decay-samples.")
        ends = (self.start_weight_decay, self.end_weight_decay)
        if self.weight_decay_incr_style == "constant" and ends != (None, None):
            found.append("--start-weight-decay and --end-weight-decay need --weight-decay-incr-style linear or cosine.")
        if self.weight_decay_incr_style != "constant" and None in ends:
            found.append("--weight-decay-incr-style needs both --start-weight-decay and --end-weight-decay.")
        return found


@dataclass(frozen=True, kw_only=True)
class LoggingConfig:
    """Logs and profiles"""

    log_interval: int = flag(100, "Iterations between log lines.", least=1)
    log_throughput: bool = flag(False, "Add TFLOP/s to the log line, and a line of tokens/s, MFU and exposed time.")
    peak_tflops: float | None = flag(
        None, "One device's peak TFLOP/s, for MFU. Default: known GPUs' dense bf16 peak.", above=0
    )
    log_params_norm: bool = flag(False, "Log the norm of the weights.")
    log_num_zeros_in_grad: bool = flag(False, "Log how many gradient entries are zero.")
    log_layer_grad_norms: bool = flag(False, "Log each layer's gradient norm.")
    moe_per_layer_logging: bool = flag(False, "Print each layer's expert load; the metrics file always has it.")
    metrics_file: str | None = flag(None, "Append one JSON line per iteration and per evaluation.")
    tensorboard_dir: str | None = flag(None, "Write TensorBoard events here.")
    tensorboard_log_interval: int = flag(1, "Iterations between TensorBoard and Weights & Biases points.", least=1)
    tensorboard_queue_size: int = flag(1000, "Events held before a write.", least=1)
    log_timers_to_tensorboard: bool = flag(False, "Add iteration time and throughput.")
    log_memory_to_tensorboard: bool = flag(False, "Add memory in use.")
    log_world_size_to_tensorboard: bool = flag(False, "Add the number of ranks.")
    log_validation_ppl_to_tensorboard: bool = flag(False, "Add validation perplexity.")
    no_log_loss_scale_to_tensorboard: bool = flag(
        False, "Leave out the loss scale.", aliases=("--disable-log-loss-scale-to-tensorboard",)
    )
    wandb_project: str | None = flag(None, "Log to this Weights & Biases project.")
    wandb_exp_name: str | None = flag(None, "Name of the run there.")
    wandb_entity: str | None = flag(None, "Its user or team.")
    wandb_save_dir: str | None = flag(None, "Its local files. Default: wandb under --save.")
    overlap_trace: str | None = flag(
        None, "Write a Chrome trace of the first steps' compute and collectives, per slice."
    )
    profile: bool = flag(False, "Mark a range of steps for Nsight Systems, or record it with --use-pytorch-profiler.")
    profile_step_start: int = flag(10, "Profile once this many iterations are done.", least=0)
    profile_step_end: int = flag(12, "Stop once this many are done.", least=1)
    profile_ranks: tuple[int, ...] = flag((), "Ranks to profile. Default: all.", least=0)
    use_pytorch_profiler: bool = flag(False, "With --profile: write PyTorch's trace under --tensorboard-dir.")
    pytorch_profiler_collect_shapes: bool = flag(False, "Record tensor shapes.", aliases=("--record-shapes",))
    pytorch_profiler_collect_callstack: bool = flag(False, "Record Python stacks.")

    def problems(self) -> list[str]:
        found = []
        if self.wandb_project and not self.wandb_exp_name:
            found.append("--wandb-project needs --wandb-exp-name, the name of the run.")
        if self.profile and self.profile_step_end <= self.profile_step_start:
            found.append("--profile-step-end must be above --profile-step-start.")
        return found


@dataclass(frozen=True, kw_only=True)
class HealthConfig:
    """Watching a long run"""

    no_check_for_nan_in_loss_and_grad: bool = flag(False, "Skip a non-finite step and go on, in place of stopping.")
    rerun_mode: Literal["validate_results", "disabled"] = flag(
        "validate_results", "Run a step that stops the job again, to find its first NaN and whether it repeats."
    )
    verify_integrity: bool = flag(
        False, "Start only from a checkpoint whose checksums are verified: any of ours, and none in another format."
    )
    check_weight_hash_across_dp_replicas_interval: int | None = flag(
        None, "Compare every replicated weight at this interval, and before each checkpoint.", least=1
    )
    slow_rank_factor: float = flag(1.5, "Name a rank whose own compute time stays this many times its peers'.", above=1)
    flight_recorder_dump_path: str | None = flag(
        None, "Folder for NCCL's record after a hang. Default: --save, or here."
    )
    flight_recorder_trace_buffer_size: int = flag(2000, "Collectives that NCCL's record keeps.", least=0)
