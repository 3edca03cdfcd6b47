"""What an iteration and an evaluation leave behind. Every log is a view of these two records."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Step:
    """The names are the metrics file's. Times and memory are the worst rank's, unless they say otherwise."""

    iteration: int
    loss: float
    grad_norm: float
    lr: float  # after the update, as Megatron logs it
    consumed_samples: int
    step_time_s: float
    tokens_per_s: float
    exposed_comm_s: float  # the mean over ranks
    slices: int
    paired: bool
    params_held: int
    global_batch_size: int
    loss_scale: float
    skipped: bool
    tflops_per_device: float
    mfu: float | None
    data_wait_s: float
    peak_memory_bytes: int
    slowest_rank: int
    slowest_compute_s: float
    extra: dict[str, float] = field(default_factory=dict)  # the routers' loss terms
    expert_load: dict[int, list[float]] = field(default_factory=dict)
    num_zeros: float | None = None
    params_norm: float | None = None
    layer_grad_norms: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluation:
    iteration: int
    consumed_samples: int
    part: str  # valid or test
    name: str  # of the validation set, when there are several
    final: bool
    loss: float
    tokens: int | None = None  # how many were predicted, under --full-validation

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 20))
