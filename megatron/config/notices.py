"""The start-up lines that keep any flag from being ignored in silence."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from megatron.config.fates import ForeignFlag
from megatron.config.flag import option

if TYPE_CHECKING:
    from megatron.config.job import Config


@dataclass(frozen=True)
class Unused:
    """What was given and reached no field."""

    flags: tuple[tuple[ForeignFlag, tuple[str, ...]], ...] = ()
    deepspeed_keys: tuple[str, ...] = ()
    missing_deepspeed_file: str | None = None

    def own_formats(self) -> list[tuple[ForeignFlag, int]]:
        """The flags that ask for a number format that we lack, each with the bytes a parameter that ours adds."""
        return [
            (flag, flag.rule.extra_bytes.get(" ".join(words), 0))
            for flag, words in self.flags
            if flag.rule.fate == "own format" and not flag.changes_nothing(words)
        ]


def notices(config: "Config") -> Iterator[str]:
    if sentences := list(_flag_sentences(config)):
        yield " ".join(sentences)
    if path := config.unused.missing_deepspeed_file:
        yield f"Assumed: --deepspeed_config {path}, which is missing, agrees with the flags."
    tp, cp = config.parallel.tensor_model_parallel_size, config.parallel.context_parallel_size
    if cp > 1:
        yield f"Context parallelism runs as Ulysses on {cp} ranks (all-to-all), in place of Megatron's ring."
        if 0 < (heads := config.model.num_attention_heads) < tp * cp:
            yield (
                f"Warning: {heads} heads leave {tp * cp - heads} of each {tp * cp} ranks (TP {tp} x Ulysses {cp}) "
                "without a head, idle during attention. The result is the same; a smaller product is faster."
            )


def _flag_sentences(config: "Config") -> Iterator[str]:
    fp8 = config.compute.fp8_format
    formats = [(flag, extra) for flag, extra in config.unused.own_formats() if fp8 or "fp8" not in flag.option]
    ignored = [flag.option for flag, _ in config.unused.flags if flag not in dict(formats)]
    ignored += [f"{option(name)} ({why})" for name, why in _inert(config) if name in config.given]
    ignored += [f'"{key}" (DeepSpeed)' for key in config.unused.deepspeed_keys]
    if ignored:
        yield f"Ignored, with no effect on the mathematics here: {', '.join(ignored)}."
    for why in dict.fromkeys(flag.rule.why for flag, _ in formats):
        alike = {flag.option: extra for flag, extra in formats if flag.rule.why == why}
        extra = sum(alike.values())
        cost = f"{extra} more byte{'s' * (extra > 1)} a parameter" if extra else "no extra memory a parameter"
        yield f"Our own format runs in place of {', '.join(alike)}: {why} ({cost})."
    if config.data.reset_attention_mask:
        yield (
            "Warning: --reset-attention-mask is honoured here, while Megatron's fused kernels ignore it, "
            "so the loss may differ from Megatron's."
        )


def _inert(config: "Config") -> Iterator[tuple[str, str]]:
    """Our own fields that this job gives nothing to act on, each with the reason."""
    model, parallel = config.model, config.parallel
    stages = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
    sharding = "sequence_parallel" if "sequence_parallel" in config.given else "activation_sharding"
    rotary = [each.name for each in fields(model) if "rotary" in each.name or "rope" in each.name]
    dynamic_scale = ("initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis")
    cases = [
        (not model.group_query_attention, "no --group-query-attention", ["num_query_groups"]),
        (model.position_embedding_type != "rope", "no RoPE", rotary),
        (
            not model.use_rope_scaling and model.position_embedding_type == "rope",
            "no --use-rope-scaling",
            ["rope_scaling_factor"],
        ),
        (config.moe.num_experts is None, "no experts", [each.name for each in fields(config.moe)]),
        (parallel.tensor_model_parallel_size == 1, "TP is 1", [sharding]),
        (parallel.pipeline_model_parallel_size == 1, "no pipeline", stages),
        (parallel.zero_stage == 0, "no ZeRO", ["fsdp_size"]),
        (parallel.input_split_dim == "none", "no split", ["input_split_count"]),
        (parallel.recompute_granularity != "full", "no full recompute", ["recompute_method", "recompute_num_layers"]),
        ("checkpoint_activations" not in config.given, "no --checkpoint-activations", ["checkpoint_num_layers"]),
        ("use_megatron_fsdp" not in config.given, "no --use-megatron-fsdp", ["data_parallel_sharding_strategy"]),
        (not config.compute.fp16, "no --fp16", ["loss_scale"]),
        (not config.compute.fp16 or config.optimizer.loss_scale, "no dynamic loss scale", dynamic_scale),
        (config.optimizer.optimizer != "sgd", "not SGD", ["sgd_momentum"]),
        (config.optimizer.optimizer != "adam", "not Adam", ["adam_beta1", "adam_beta2", "adam_eps"]),
        (config.schedule.lr_decay_style != "WSD", "not WSD", _named(config.schedule, "lr_wsd_")),
        (not config.run.manual_gc, "no --manual-gc", ["manual_gc_interval", "no_manual_gc_eval"]),
        (not config.run.exit_signal_handler, "no --exit-signal-handler", ["exit_signal"]),
        (not config.logging.profile, "no --profile", _named(config.logging, "profile_")),
        (not config.logging.wandb_project, "no --wandb-project", _named(config.logging, "wandb_")),
        (model.position_embedding_type != "learned_absolute", "no learned positions", ["reset_position_ids"]),
    ]
    return ((name, why) for applies, why, names in cases if applies for name in names)


def _named(section: Any, prefix: str) -> list[str]:
    return [each.name for each in fields(section) if each.name.startswith(prefix)]
