"""How gradients become updates."""

from dataclasses import dataclass
from typing import Literal

from megatron.config.flag import flag, option

MomentType = Literal["fp32", "fp16", "bf16", "fp8"]
MasterType = Literal["fp32", "fp16", "bf16", "auto"]
MASTER_TYPES = ("main_params_dtype", "megatron_fsdp_main_params_dtype")
# These only say where and how the state is kept, so a run may change them when it restarts.
STORAGE = (
    "optimizer_cpu_offload",
    "optimizer_offload_fraction",
    "no_pin_cpu_params",
    "use_precision_aware_optimizer",
    *MASTER_TYPES,
)


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """Optimizer"""

    optimizer: Literal["adam", "sgd", "muon", "dist_muon"] = flag(
        "adam", "AdamW; SGD with momentum; or Muon for matrices and AdamW for the rest. dist_muon is muon with ZeRO."
    )
    adam_beta1: float = flag(0.9, "Decay of Adam's first moment.", least=0, below=1)
    adam_beta2: float = flag(0.999, "Decay of Adam's second moment.", least=0, below=1)
    adam_eps: float = flag(1e-8, "Adam's epsilon.", least=0)
    sgd_momentum: float = flag(0.9, "SGD's momentum.", least=0, below=1)
    muon_momentum: float = flag(0.9, "Decay of Muon's momentum.", least=0, below=1)
    muon_nesterov: bool = flag(False, "Muon looks ahead along its momentum.", aliases=("--muon-use-nesterov",))
    muon_no_split_qkv: bool = flag(False, "Muon takes queries, keys and values as one matrix.")
    muon_scale_mode: Literal["spectral", "unit_rms_norm", "shape_scaling"] = flag(
        "spectral", "Muon's update is multiplied by the root of max(out, in), of out / in, or of max(1, out / in)."
    )
    muon_extra_scale_factor: float = flag(1.0, "Muon's update is also multiplied by this.", least=0)
    muon_coefficient_type: Literal["simple", "quintic", "polar_express", "cans", "aol", "deepseekv4"] = flag(
        "quintic", "The polynomials of Muon's Newton-Schulz iteration."
    )
    muon_num_ns_steps: int = flag(5, "Steps of that iteration.", least=1, most=1000)
    muon_fp32_matmul_prec: Literal["low", "medium", "high", "highest"] = flag(
        "medium", "The iteration runs in bf16 (medium), TF32 (high) or fp32 (highest, and low as in Megatron)."
    )
    muon_tp_mode: Literal["duplicated", "distributed", "auto", "layer_sharded", "blockwise"] = flag(
        "duplicated", "Muon always works on whole matrices, so all are alike, and blockwise is refused above TP 1."
    )
    muon_scalar_optimizer: Literal["adam", "lion"] = flag("adam", "For what Muon leaves. Muon refuses lion.")
    exp_avg_dtype: MomentType = flag(
        "fp32", "How Adam's first moment is stored. bf16 changes the result slightly. fp16 is bf16; fp8 is refused."
    )
    exp_avg_sq_dtype: MomentType = flag("fp32", "The same for Adam's second moment.")
    use_precision_aware_optimizer: bool = flag(
        False, "With --bf16, keep of each master weight only the 16 bits that its weight lacks."
    )
    main_params_dtype: MasterType = flag("fp32", "Any other than fp32 is --use-precision-aware-optimizer.")
    megatron_fsdp_main_params_dtype: MasterType = flag("fp32", "The same.")
    optimizer_cpu_offload: bool = flag(
        False, "Keep master weights and moments in the host's memory.", aliases=("--cpu-optimizer",)
    )
    optimizer_offload_fraction: float = flag(1.0, "The share of them, rounded up to whole buckets.", least=0, most=1)
    no_pin_cpu_params: bool = flag(False, "Do not pin that memory. Its copies are then slower, and do not overlap.")
    clip_grad: float = flag(1.0, "Clip the gradient's norm to this; 0 turns clipping off.", least=0)
    skip_grad_norm: float | None = flag(None, "Skip the update when the gradient's norm is above this.", above=0)
    calculate_per_token_loss: bool = flag(False, "Average the loss over the global batch's tokens at once.")
    loss_scale: float | None = flag(None, "Fixed loss scale for fp16. Default: dynamic.", above=0)
    initial_loss_scale: float = flag(2**32, "First dynamic loss scale.", above=0)
    min_loss_scale: float = flag(1.0, "Lowest dynamic loss scale.", above=0)
    loss_scale_window: float = flag(1000, "Good steps before the scale doubles.", least=1)
    hysteresis: int = flag(2, "Overflows before the scale halves.", least=1)

    @property
    def method(self) -> str:
        return method_of(self.optimizer)

    def moments(self, matrix: bool) -> tuple[str, ...]:
        """A weight's state: tensors of its shape, by their names in a checkpoint. `matrix`: Muon would take it."""
        one = self.method == "sgd" or (matrix and self.method == "muon")
        return ("momentum",) if one else ("exp_avg", "exp_avg_sq")

    @property
    def narrow_moments(self) -> dict[str, str]:
        """The moments that are stored in bf16, each with the type that its flag asks for."""
        asked = {"exp_avg": self.exp_avg_dtype, "exp_avg_sq": self.exp_avg_sq_dtype}
        return {name: asked[name] for name in self.moments(False) if asked.get(name, "fp32") != "fp32"}

    @property
    def narrow_master_flags(self) -> list[str]:
        """Returns the flags that ask for master weights in 16 bits."""
        return [option(name) for name in MASTER_TYPES if getattr(self, name) != "fp32"]

    @property
    def keeps_remainders(self) -> bool:
        """Says whether the master of a bf16 weight is kept as the 16 bits that the weight lacks."""
        return self.use_precision_aware_optimizer or bool(self.narrow_master_flags)

    @property
    def offloaded_share(self) -> float:
        return self.optimizer_offload_fraction if self.optimizer_cpu_offload else 0.0

    def problems(self) -> list[str]:
        found = []
        if self.loss_scale is None and self.min_loss_scale > self.initial_loss_scale:
            found.append(f"--min-loss-scale {self.min_loss_scale:g} is above --initial-loss-scale; lower it.")
        if self.method == "muon" and self.muon_scalar_optimizer != "adam":
            found.append("--muon-scalar-optimizer lion is not supported: only AdamW can take what Muon leaves.")
        if in_fp8 := [option(f"{name}_dtype") for name, kind in self.narrow_moments.items() if kind == "fp8"]:
            found.append(
                f"{' and '.join(in_fp8)} fp8 is not supported: 8 bits need a scale for each shard, which would make "
                "the result depend on the layout. Use bf16, which takes 1 more byte a parameter for each moment."
            )
        return found


def method_of(optimizer: str) -> str:
    """One name for the values of --optimizer that have the same state and updates."""
    return "muon" if optimizer == "dist_muon" else optimizer
