"""What a Megatron checkpoint says beside its tensors: flags, position, schedule and the optimizer's counters."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from itertools import cycle
from pathlib import Path
from typing import Any, get_args, get_type_hints

from megatron.checkpoint.megatron_lm import attention
from megatron.checkpoint.pickles import Inert
from megatron.checkpoint.pieces import Stored
from megatron.checkpoint.source import LACKING_LOSS, Source, Tensors, with_tuples
from megatron.config.data import DataConfig, TokenizerConfig
from megatron.config.effects import affecting
from megatron.config.flag import option
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig
from megatron.config.run import RunConfig
from megatron.errors import UserError

SCHEDULE_NAMES = {
    "max_lr": "lr",
    "min_lr": "min_lr",
    "lr_decay_style": "lr_decay_style",
    "lr_warmup_steps": "lr_warmup_samples",
    "lr_decay_steps": "lr_decay_samples",
    "start_wd": "start_weight_decay",
    "end_wd": "end_weight_decay",
    "wd_incr_style": "weight_decay_incr_style",
    "wd_incr_steps": "train_samples",
}
BALANCING_LOSSES = get_args(get_type_hints(MoEConfig)["moe_router_load_balancing_type"])
# Features that change the forward pass, most with no tensor to show for it, and the values that we compute.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "position_embedding_type": ("learned_absolute", "rope", "yarn", "none"),
    "normalization": ("LayerNorm", "RMSNorm"),
    "moe_router_score_function": ("softmax", "sigmoid"),
    "softmax_type": ("vanilla", "off-by-one", "learnable"),
    "rope_type": ("rope", "yarn"),
    "spec": (["local"], ("local",)),
    **dict.fromkeys(
        (
            "experimental_attention_variant",
            "qk_l2_norm",
            "use_mup",
            "enable_mhc_connections",
            "heterogeneous_layers_config_path",
            "heterogeneous_layers_config_encoded_json",
            "mtp_use_repeated_layer",
            "mtp_hsm",
            "mtp_hybrid_override_pattern",
            "is_hybrid_model",
            "hybrid_layer_pattern",
            "hybrid_override_pattern",
            "moe_latent_size",
            "moe_mlp_glu_interleave_size",
            "moe_shared_expert_glu_interleave_size",
            "moe_apply_probs_on_input",
        ),
        (),
    ),
}


def arguments_of(common: Any, path: Path) -> dict[str, Any]:
    if not isinstance(common, dict) or not isinstance(common.get("args"), Inert):
        raise UserError(f"{path} holds no Megatron arguments, which give the model's shape. Save it from Megatron-LM.")
    version = common.get("checkpoint_version", 0)
    if version < 2:
        raise UserError(f"{path} has checkpoint_version {version}. Load and save it once in Megatron of 2021 or later.")
    return dict(vars(common["args"]))


def megatron_source(path: Path, common: dict[str, Any], core: bool, index: Callable[[], Tensors]) -> Source:
    """`core` is false for the nested model of 2023."""
    args = arguments_of(common, path)
    progress = None
    if path.name != "release" and isinstance(common.get("iteration"), int):
        schedule = common.get("opt_param_scheduler") or {}
        progress = {
            "iteration": common["iteration"],
            "consumed_train_samples": args.get("consumed_train_samples", 0),
            "consumed_valid_samples": args.get("consumed_valid_samples", 0),
            "schedule_samples": schedule.get("num_steps", 0),
            "schedule": {ours: schedule[theirs] for theirs, ours in SCHEDULE_NAMES.items() if theirs in schedule},
        }
    counters = _counters(common.get("optimizer"), progress["iteration"]) if progress else {}
    flags = _flags(args, core, path)
    source = Source(path=path, format="megatron", flags=flags, index=index, progress=progress, counters=counters)
    if LACKING_LOSS in flags:
        source.notices.append(
            f"{path} was balanced by {flags[LACKING_LOSS]}, which is left behind; the logits are the same"
        )
    return source


def _flags(args: dict[str, Any], core: bool, path: Path) -> dict[str, Any]:
    for name, values in SUPPORTED.items():
        if args.get(name) and args[name] not in values:
            shown = option(name) if args[name] is True else f"{option(name)} {args[name]}"
            raise UserError(f"{path} was trained with {shown}, which megatron-domino does not have.")
    names = [each.name for section in (ModelConfig, MoEConfig, TokenizerConfig) for each in fields(section)]
    names += [*affecting("order", RunConfig, DataConfig), "optimizer", "no_save_optim"]
    flags = with_tuples({name: args[name] for name in names if args.get(name) is not None})
    if args.get("yarn_correction_range_round_to_int") is False:
        flags["no_yarn_correction_range_round_to_int"] = True
    unheeded = ModelConfig.unheeded(args)  # Megatron saves them all the same
    flags = {name: value for name, value in flags.items() if name not in unheeded} | attention.renamed_flags(args)
    flags["disable_bias_linear"] = not args.get("add_bias_linear", True)
    flags["norm_epsilon"] = args.get("norm_epsilon", args.get("layernorm_epsilon", 1e-5))
    flags["apply_layernorm_1p"] = bool(args.get("apply_layernorm_1p") or args.get("layernorm_zero_centered_gamma"))
    flags["no_bias_gelu_fusion"] = not args.get("bias_gelu_fusion", True)
    if args.get("use_rotary_position_embeddings"):
        flags["position_embedding_type"] = "rope"
    if core:  # Megatron Core takes these flags and does nothing with them
        flags |= {"apply_residual_connection_post_layernorm": False, "openai_gelu": False}
    if flags.get("tokenizer_type") == "NullTokenizer" and "null_tokenizer_eod_id" not in args and "vocab_size" in flags:
        flags["vocab_size"] += 1  # before that flag, the end of document came after --vocab-size ids
    return flags | _balancing(args, path)


def _balancing(args: dict[str, Any], path: Path) -> dict[str, Any]:
    """Returns the flags of the balancing loss. One that we cannot compute changes no logit, and is only recorded."""
    kinds, weights = (
        list(value) if isinstance(value, list | tuple) else [value]
        for value in (args.get("moe_router_load_balancing_type") or "aux_loss", args.get("moe_aux_loss_coeff") or 0.0)
    )
    flags = {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.0}
    if not args.get("num_experts"):
        return flags
    if routers := [kind for kind in kinds if kind not in (*BALANCING_LOSSES, "global_aux_loss")]:
        raise UserError(
            f"{path} was trained with --moe-router-load-balancing-type {routers[0]}, a router that megatron-domino "
            "does not have."
        )
    active = [(kind, weight) for kind, weight in zip(kinds, cycle(weights)) if weight and kind != "none"]
    if len(active) > 1 or any(kind not in BALANCING_LOSSES for kind, _ in active):
        return flags | {LACKING_LOSS: " and ".join(f"{kind} at {weight}" for kind, weight in active)}
    if active:
        return dict(zip(flags, active[0]))
    return flags | {"moe_router_load_balancing_type": kinds[0] if kinds[0] in BALANCING_LOSSES else "none"}


def note_router_bias(source: Source, biases: Iterable[Stored]) -> None:
    """Later releases give the router a bias whenever linear layers have one. No flag says so; only the tensors do.

    Zeros are what `export` writes for a model without.
    """
    if source.flags.get("num_experts") and not source.flags["disable_bias_linear"]:
        source.flags["moe_router_bias"] = source.flags.get("moe_router_bias") or any(b.read().any() for b in biases)


def _counters(optimizer: Any, iteration: int) -> dict[str, Any]:
    """Reads the optimizer's counters.

    Where the step count lies varies with the optimizer, its wrappers and the release.
    """
    steps = next(_values(optimizer, ("common_step", "step")), iteration)
    counters: dict[str, Any] = {"steps": int(_number(steps))}
    if scaler := next(_values(optimizer, ("grad_scaler",)), None):
        counters["loss_scale"] = {
            "scale": _number(scaler["scale"]),
            "good_steps": scaler["growth_tracker"],
            "tolerance": scaler["hysteresis_tracker"],
        }
    return counters


def _values(tree: Any, keys: tuple[str, ...]) -> Iterator[Any]:
    children = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    for key, child in children:
        if key in keys:
            yield child
        else:
            yield from _values(child, keys)


def _number(value: Any) -> float:
    (number,) = value.read().view(-1).tolist() if isinstance(value, Stored) else (value,)
    return float(number)
