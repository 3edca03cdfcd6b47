"""Which stored activations wait for backward in the host's memory. None of it changes the model."""

from dataclasses import dataclass
from typing import Literal

from megatron.config.flag import flag

Module = Literal[
    "attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm", "expert_fc1", "moe_act", "fused_group_mlp"
]
EXPERT_MODULES = ("expert_fc1", "moe_act", "expert_fc2")  # together, they are fused_group_mlp


@dataclass(frozen=True, kw_only=True)
class OffloadConfig:
    """Activations on the host"""

    cpu_offloading_num_layers: int = flag(
        0, "Move all that the first N layers of each stage store for backward to the host.", least=0
    )
    fine_grained_activation_offloading: bool = flag(False, "Move what --offload-modules store to the host.")
    offload_modules: tuple[Module, ...] = flag((), "The parts of each layer whose inputs move.")
    activation_offload_fraction: float = flag(
        1.0, "Of a stage's --offload-modules, move only this share, the earliest.", least=0, most=1
    )
    delta_offload_bytes_across_pp_ranks: int = flag(
        0, "Pipeline rank r keeps up to r times so many bytes of --offload-modules on its GPU.", least=0
    )
    checkpoint_in_cpu: bool = flag(False, "Move the inputs that full recompute keeps to the host.")
    min_offloaded_tensor_size: int = flag(
        2**20, "A tensor stays on the GPU if it has fewer elements, in all slices together.", least=0
    )

    @property
    def modules(self) -> frozenset[str]:
        """Returns the modules that move by name."""
        if not self.fine_grained_activation_offloading:
            return frozenset()
        if "fused_group_mlp" in self.offload_modules:
            return frozenset((*self.offload_modules, *EXPERT_MODULES))
        return frozenset(self.offload_modules)

    @property
    def moves_activations(self) -> bool:
        return bool(self.cpu_offloading_num_layers or self.modules or self.checkpoint_in_cpu)

    def problems(self) -> list[str]:
        if self.fine_grained_activation_offloading and not self.offload_modules:
            return [
                "--fine-grained-activation-offloading needs to know what to move; add, for example, "
                "--offload-modules core_attn attn_proj."
            ]
        return []
