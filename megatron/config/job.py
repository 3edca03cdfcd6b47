"""The whole configuration of a job: one frozen section per topic."""

import dataclasses
from dataclasses import dataclass
from typing import Any, get_type_hints

from megatron.config.checkpoint import CheckpointConfig
from megatron.config.data import ChatConfig, DataConfig, TokenizerConfig
from megatron.config.foreign import Unused
from megatron.config.model import ModelConfig
from megatron.config.model.lora import LoraConfig
from megatron.config.moe import MoEConfig
from megatron.config.offload import OffloadConfig
from megatron.config.optimizer import OptimizerConfig
from megatron.config.parallel import ComputeConfig, ParallelConfig
from megatron.config.run import HealthConfig, LoggingConfig, RunConfig, ScheduleConfig


@dataclass(frozen=True, kw_only=True)
class Config:
    model: ModelConfig
    moe: MoEConfig
    lora: LoraConfig
    parallel: ParallelConfig
    offload: OffloadConfig
    compute: ComputeConfig
    run: RunConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    data: DataConfig
    chat: ChatConfig
    tokenizer: TokenizerConfig
    checkpoint: CheckpointConfig
    logging: LoggingConfig
    health: HealthConfig

    world_size: int = 1
    own_block: str | None = None  # the names of the user's, as checkpoints record them
    own_loss: str | None = None
    given: frozenset[str] = frozenset()  # fields that the user set, by any spelling
    unused: Unused = dataclasses.field(default_factory=Unused)

    @property
    def flags(self) -> dict[str, Any]:
        """Returns the fields of all sections."""
        sections = (getattr(self, part) for part in SECTIONS)
        return {each.name: getattr(section, each.name) for section in sections for each in dataclasses.fields(section)}

    @property
    def own_code(self) -> bool:
        return self.own_block is not None or self.own_loss is not None

    def moments(self, matrix: bool) -> tuple[str, ...]:
        """The optimizer's state for a weight that Muon would take, or for another. Evaluation alone needs none."""
        return () if self.run.skip_train else self.optimizer.moments(matrix)

    @property
    def uses_muon(self) -> bool:
        return self.optimizer.method == "muon" and not self.run.skip_train

    def replace(self, **values: Any) -> "Config":
        """A copy with these fields changed, whichever sections they are in. `validate` checks the result."""
        changed = {"world_size": values.pop("world_size", self.world_size)}  # the job's, not the dry run's flag
        for name, fields in _FIELDS.items():
            if mine := {each: values.pop(each) for each in fields.intersection(values)}:
                changed[name] = dataclasses.replace(getattr(self, name), **mine)
        return dataclasses.replace(self, **changed, **values)


SECTIONS: dict[str, type] = {
    name: kind for name, kind in get_type_hints(Config).items() if getattr(kind, "__name__", "").endswith("Config")
}
_FIELDS = {name: frozenset(each.name for each in dataclasses.fields(kind)) for name, kind in SECTIONS.items()}
