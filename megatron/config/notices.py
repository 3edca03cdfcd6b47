"""The start-up lines that keep any flag from being ignored in silence."""

from collections.abc import Collection, Iterator

from megatron.config import stages
from megatron.config.flag import option
from megatron.config.foreign import ForeignFlag
from megatron.config.idle import features, idle_fields
from megatron.config.job import Config
from megatron.config.layout import Layout
from megatron.config.parallel import Compression


def empty_words(remarks: Collection[str]) -> list[str]:
    return [f"Warning: {'; '.join(remarks)}. Is a shell variable unset?"] if remarks else []


def notices(config: Config) -> tuple[str, ...]:
    """Lines for start-up: flags without effect, and where this run differs from Megatron's."""
    lines = [" ".join(_flag_sentences(config)), *empty_words(config.unused.empty), *_assumptions(config)]
    return tuple(filter(None, lines))


def _assumptions(config: Config) -> Iterator[str]:
    if path := config.unused.missing_deepspeed_file:
        yield f"Assumed: --deepspeed_config {path}, which is missing, agrees with the flags."
    yield from stages.notices(config)
    asked, sent = config.compute.compression, Layout.compressible(config)
    if flags := Compression(*map(min, asked, sent)).flags:
        yield f"{flags}: what is sent is rounded to 8 bits, which changes the result slightly. Evaluation is exact."
    yield from _narrow_moments(config)
    if config.optimizer.keeps_remainders and config.compute.bf16 and not config.run.skip_train:
        yield (
            "--use-precision-aware-optimizer: master weights are kept as 16-bit remainders, and one in 131,072 loses "
            "its last bit. That can change the result's last digits."
        )
    if config.moe.num_experts and config.moe.moe_router_force_load_balancing:
        yield (
            "Warning: --moe-router-force-load-balancing routes tokens at random. It is for timing only: "
            "neither the loss nor the checkpoints are this model's."
        )
    tp, cp = config.parallel.tensor_model_parallel_size, config.parallel.context_parallel_size
    if cp > 1:
        line = f"Context parallelism runs as Ulysses on {cp} ranks (all-to-all), in place of Megatron's ring."
        if config.parallel.recompute_granularity is None:
            line += " It stores attention's output twice; --recompute-granularity selective makes up for that."
        yield line
        if 0 < (heads := config.model.num_attention_heads) < tp * cp:
            yield (
                f"Warning: {heads} heads leave {tp * cp - heads} of each {tp * cp} ranks (TP {tp} x Ulysses {cp}) "
                "without a head, idle during attention. The result is the same; a smaller product is faster."
            )


def _narrow_moments(config: Config) -> Iterator[str]:
    asked = {option(f"{name}_dtype"): kind for name, kind in config.optimizer.narrow_moments.items()}
    if asked and not config.run.skip_train:
        line = f"{', '.join(asked)}: Adam's state is rounded to bf16, which changes the result slightly."
        if "fp16" in asked.values():
            line += " It stands for fp16, which takes as much memory and cannot hold the squares of small gradients."
        yield line


def _flag_sentences(config: Config) -> Iterator[str]:
    fp8 = config.compute.fp8_format
    formats = [flag for flag in config.unused.own_formats() if fp8 or "fp8" not in flag.option]
    ignored = [_named(flag, config) for flag, _ in config.unused.flags if flag not in formats]
    ignored += [f"{option(name)} ({why})" for name, why in config.unused.passed_over]
    ignored += [f"{option(name)} ({why})" for name, why in idle_fields(config).items() if name in config.given]
    ignored += [f'"{key}" (DeepSpeed)' for key in config.unused.deepspeed_keys]
    if ignored:
        yield f"Ignored, with no effect on the mathematics here: {', '.join(ignored)}."
    for why in dict.fromkeys(flag.rule.why for flag in formats):
        alike = dict.fromkeys(flag.option for flag in formats if flag.rule.why == why)
        yield f"Our own format runs in place of {', '.join(alike)}: {why} (no extra memory a parameter)."
    if config.data.reset_attention_mask:
        yield (
            "Warning: --reset-attention-mask is honoured here, while Megatron's fused kernels ignore it, "
            "so the loss may differ from Megatron's."
        )


def _named(flag: ForeignFlag, config: Config) -> str:
    """Returns the flag's name, with the reason if it is ignored only in this kind of job."""
    has_it, lack = features(config)[flag.rule.needs] if flag.rule.needs else (True, "")
    return flag.option if has_it else f"{flag.option} ({lack})"
