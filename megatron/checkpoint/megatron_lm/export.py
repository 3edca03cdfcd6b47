"""Writes a model and its position as a `torch_dist` checkpoint, which Megatron loads in any layout.

Megatron's local layers and Transformer Engine's ask for slightly different keys. Both sets are written, since a key
that nobody asks for is ignored.
"""

import json
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from io import BytesIO
from pathlib import Path
from typing import Any

import torch

from megatron.atomic import write_durably
from megatron.checkpoint.compare import Meanings
from megatron.checkpoint.megatron_lm import attention
from megatron.checkpoint.megatron_lm.args import SCHEDULE_NAMES
from megatron.checkpoint.megatron_lm.dcp import write_dcp
from megatron.checkpoint.megatron_lm.names import MTP_PARTS, Module
from megatron.checkpoint.pieces import Shape, Stored, join
from megatron.checkpoint.source import Source
from megatron.config.data import DataConfig, TokenizerConfig
from megatron.config.effects import affecting, meanings
from megatron.config.flag import flags_of, option
from megatron.config.model import ModelConfig
from megatron.config.model.positions import PLAIN_ROPE, STRETCH, YARN_SHAPE
from megatron.config.moe import MoEConfig
from megatron.config.run import RunConfig
from megatron.errors import UserError

# The model flags that this file can write. Any other is refused until it has code here, even if Megatron has its name.
WRITABLE = {
    *"""num_layers hidden_size num_attention_heads seq_length max_position_embeddings ffn_hidden_size kv_channels
    group_query_attention num_query_groups qk_layernorm window_size window_attn_skip_freq attention_output_gate
    softmax_type swiglu quick_geglu glu_linear_offset activation_func_clamp_value squared_relu
    no_bias_gelu_fusion openai_gelu disable_bias_linear add_qkv_bias untie_embeddings_and_output_weights normalization
    norm_epsilon apply_layernorm_1p apply_residual_connection_post_layernorm position_embedding_type rotary_base
    rotary_percent rotary_interleaved no_rope_freq mtp_num_layers padded_vocab_size num_experts moe_router_topk
    moe_ffn_hidden_size moe_layer_freq moe_shared_expert_intermediate_size moe_shared_expert_gate
    moe_router_pre_softmax moe_router_score_function moe_router_topk_scaling_factor moe_router_num_groups
    moe_router_group_topk moe_router_enable_expert_bias""".split(),  # noqa: SIM905
    *attention.WRITABLE,
    *PLAIN_ROPE,
    *STRETCH,
    *YARN_SHAPE,
}
# Megatron's key for a tensor is its module's, a dot and "weight" or "bias", except in these modules.
ODD_KEYS = {".layer_norm": "_{}", ".gate": "_{}", ".core_attention": ".softmax_offset"}


def check_exportable(source: Source) -> None:
    model, moe = source.model, source.moe
    shared = moe.num_experts and moe.moe_shared_expert_intermediate_size
    all_sparse = all(map(moe.has_experts, range(model.num_layers)))
    if model.pattern:
        raise UserError(f"{source.path} is a hybrid model, which is not written for Megatron. Use --to hf or native.")
    lacking: dict[str, object] = {option(name): True for name in _lost(model, moe)}
    lacking |= {
        "--position-embedding-type longrope": model.rope_kind == "longrope",
        "--rotary-interleaved and YaRN": model.position_embedding_type == "yarn" and model.rotary_interleaved,
        "--apply-residual-connection-post-layernorm": model.apply_residual_connection_post_layernorm,
        "--openai-gelu with --disable-bias-linear": model.activation == "gelu_tanh" and not model.bias,
        "--num-experts and the tanh GELU (--no-bias-gelu-fusion trains with the exact one)": (
            moe.num_experts and model.activation == "gelu_tanh"
        ),
        "--moe-shared-expert-intermediate-size and biases": shared and model.bias,
        "--moe-router-bias and --disable-bias-linear": moe.num_experts and moe.moe_router_bias and not model.bias,
        "--moe-router-enable-expert-bias and a softmax": (
            moe.num_experts and moe.moe_router_enable_expert_bias and moe.moe_router_score_function == "softmax"
        ),
        "--glu-linear-offset and --swiglu": model.swiglu and model.glu_linear_offset,
        "--activation-func-clamp-value and a dense --swiglu": (
            model.swiglu and model.activation_func_clamp_value and not all_sparse
        ),
    }
    for name, used in lacking.items():
        if used:
            raise UserError(
                f"{source.path} was trained with {name}, which Megatron Core does not compute, so it would be another "
                "model there. Nothing is written."
            )


def _foreign(model: ModelConfig, moe: MoEConfig) -> dict[str, Any]:
    """The flags that Megatron lacks, or passes over in this model, with their defaults."""
    passed_over = model.unheeded(asdict(model))
    return {
        flag.name: flag.default
        for flag in (*flags_of(ModelConfig), *flags_of(MoEConfig))
        if flag.affects and flag.affects.on != "nothing" and flag.name != "moe_router_bias"  # it follows the biases
        if flag.name not in WRITABLE or flag.name in passed_over
    }


def _without(model: ModelConfig, moe: MoEConfig, defaults: Mapping[str, Any]) -> tuple[ModelConfig, MoEConfig]:
    def reset(section: Any) -> Any:
        return replace(section, **{name: value for name, value in defaults.items() if hasattr(section, name)})

    return reset(model), reset(moe)


def _lost(model: ModelConfig, moe: MoEConfig) -> list[str]:
    """Returns the foreign flags that make a difference. Another may only spell out what its default gives."""

    def meant(*sections: Any) -> Meanings:
        return meanings("tensors", *sections) | meanings("logits", *sections)

    foreign, ours = _foreign(model, moe), meant(model, moe)
    return [name for name, value in foreign.items() if meant(*_without(model, moe, {name: value})) != ours]


def write_torch_dist(source: Source, folder: Path, dtype: torch.dtype | None, tokenizer: TokenizerConfig) -> None:
    """`folder` is the iteration's own. Without a `dtype` the weights stay as they are stored."""
    weights, described = source.refusing_non_finite(dtype).tensors["weight"], source.spec.weights
    unused = set(weights)
    tensors: dict[str, dict[Shape, Stored]] = defaultdict(dict)
    extra_states = []
    for module in _modules(source.model, source.moe):
        for leaf in ("weight", "bias", "expert_bias"):
            if names := [name for ours in module.ours if (name := f"{ours}.{leaf}") in weights]:
                stored = _interleaved([weights[name] for name in names], module.groups)
                key = module.name + ODD_KEYS.get(module.name[module.name.rfind(".") :], ".{}").format(leaf)
                rounded = described[names[0]].role != "buffer"  # Megatron keeps those in fp32
                tensors[key][module.place] = replace(stored, dtype=dtype) if dtype and rounded else stored
                unused -= set(names)
        if module.name.endswith(".router") and source.model.bias and not source.moe.moe_router_bias:  # Megatron's has
            stored = weights[f"{module.ours[0]}.weight"]
            tensors[f"{module.name}.bias"][module.place] = Stored.zeros(stored.shape[:1], dtype or stored.dtype)
        # Where FP8's scales would be. Megatron asks for them even of layers that have none.
        place, among = (".".join(map(str, numbers)) for numbers in (module.place or (0,), module.among or (1,)))
        extra_states.append(f"{module.name}._extra_state/shard_{place}_{among}")
    if unused:
        raise UserError(f"Megatron has no place for {min(unused)} of {source.path}. Convert it with --to native.")
    write_dcp(folder, tensors, extra_states)
    torch.save(_common(source, tokenizer), common := BytesIO())
    write_durably(folder / "common.pt", common.getvalue())
    backend = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    write_durably(folder / "metadata.json", json.dumps(backend).encode())


def loading_flags(source: Source, tokenizer: TokenizerConfig) -> list[str]:
    """The words that describe the model to Megatron, whose --use-checkpoint-args would leave some of them out."""
    words = []
    for kind, section in zip((ModelConfig, MoEConfig, TokenizerConfig), (*_explicit(source), tokenizer)):
        for flag in flags_of(kind):
            if flag.name == "moe_router_bias":
                continue
            if (value := getattr(section, flag.name)) != flag.default or flag.name == "tokenizer_type":
                text = ",".join(map(str, value)) if isinstance(value, tuple) else str(_whole(value))
                text = f"[{text}]" if isinstance(value, tuple) and flag.parse else text
                words += [flag.option] if flag.type is bool else [flag.option, text]
    if source.moe.num_experts and source.model.bias:  # or Megatron refuses experts with biases
        words += ["--expert-tensor-parallel-size", "1"]
    words += attention.loading_flags(source.model)
    return [*words, "--no-load-optim", "--no-load-rng"] if source.progress else words


def _modules(model: ModelConfig, moe: MoEConfig) -> Iterator[Module]:
    yield Module("embedding.word_embeddings", ("embedding",))
    yield Module("embedding.position_embeddings", ("positions",))
    stacked = not moe.num_experts or moe.moe_layer_freq == 1
    for index in range(model.num_layers):
        for module in _layer(model, moe.num_experts if moe.has_experts(index) else None):
            module = module._replace(ours=tuple(f"layers.{index}.{name}" for name in module.ours))
            if stacked:
                module = module._replace(place=(index, *module.place), among=(model.num_layers, *module.among))
            yield module._replace(name=f"decoder.layers.{'' if stacked else f'{index}.'}{module.name}")
    yield Module("decoder.final_layernorm", ("final_norm",))
    yield Module("output_layer", ("output",))
    for depth in range(model.mtp_num_layers or 0):  # never stacked
        layer = _layer(model, moe.num_experts if moe.has_experts(model.num_layers - 1) else None)
        parts = [module._replace(name=f"transformer_layer.{module.name}") for module in layer]
        for module in [*parts, *(Module(theirs, (ours,)) for theirs, ours in MTP_PARTS.items())]:
            ours = tuple(f"layers.{model.num_layers + depth}.{name}" for name in module.ours)
            yield module._replace(name=f"mtp.layers.{depth}.{module.name}", ours=ours)


def _layer(model: ModelConfig, experts: int | None) -> Iterator[Module]:
    def mlp(name: str, ours: str, place: Shape = (), among: Shape = ()) -> Iterator[Module]:
        yield Module(f"{name}.linear_fc1", (f"{ours}.gate", f"{ours}.up"), 1, place, among)
        yield Module(f"{name}.linear_fc2", (f"{ours}.down",), 1, place, among)

    yield from attention.modules(model)
    yield Module("self_attention.core_attention", ("attention.sinks",))
    yield Module("self_attention.linear_proj", ("attention.out",))
    yield Module("mlp.linear_fc1.layer_norm", ("mlp_norm",))
    if experts or attention.keeps_mlp_norm_apart(model):
        yield Module("pre_mlp_layernorm", ("mlp_norm",))
    if not experts:
        yield from mlp("mlp", "mlp")
        return
    yield Module("mlp.router", ("moe.router",))
    for expert in range(experts):
        yield from mlp("mlp.experts.experts", f"moe.experts.{expert}", (expert,), (experts,))
    yield from mlp("mlp.shared_experts", "moe.shared")
    yield Module("mlp.shared_experts.gate", ("moe.shared_gate",))


def _interleaved(parts: list[Stored], groups: int) -> Stored:
    sizes = [part.shape[0] // groups for part in parts]
    return join([part.rows(group * size, size) for group in range(groups) for part, size in zip(parts, sizes)])


def _explicit(source: Source) -> tuple[ModelConfig, MoEConfig]:
    """Returns the model's flags with the widths spelt out, and with the tanh form of GELU asked for in the one way that
    Megatron Core heeds.
    """
    model, moe = _without(source.model, source.moe, _foreign(source.model, source.moe))
    skips = tuple(int(not model.rotates(layer)) for layer in range(model.num_layers))
    model = replace(
        model,
        ffn_hidden_size=model.mlp_width,
        kv_channels=model.value_width,
        no_rope_freq=skips if model.no_rope_freq else None,  # Megatron's period must divide the depth
        window_size=None if model.window is None else (model.window, 0),
        openai_gelu=False,
        no_bias_gelu_fusion=model.activation in ("gelu_erf", "squared_relu", "quick_geglu"),
    )
    if not moe.num_experts:
        return model, MoEConfig()
    return model, replace(moe, moe_ffn_hidden_size=moe.moe_ffn_hidden_size or model.mlp_width)


def _whole(value: Any) -> Any:
    """Megatron declares as integers some flags that we take as floats, such as RoPE's base."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _common(source: Source, tokenizer: TokenizerConfig) -> dict[str, Any]:
    """What `args.megatron_source` reads. It has only types that `torch.load` allows with Megatron's `weights_only`."""
    (model, moe), progress = _explicit(source), source.progress or {}
    args = {
        name: source.flags[name]
        for name in (*affecting("order", RunConfig, DataConfig), "optimizer")
        if name in source.flags
    }
    args |= asdict(model) | asdict(moe) | asdict(tokenizer)
    args = {name: list(value) if isinstance(value, tuple) else value for name, value in args.items()}
    args |= {
        "rotary_base": _whole(model.rotary_base),
        "window_size": model.window_size,
        "num_query_groups": model.kv_heads,
        "add_bias_linear": model.bias,
        "add_qkv_bias": model.qkv_bias,
        "bias_gelu_fusion": model.activation == "gelu_tanh",
        "layernorm_epsilon": model.norm_epsilon,
        "layernorm_zero_centered_gamma": model.apply_layernorm_1p,
        "yarn_correction_range_round_to_int": not model.no_yarn_correction_range_round_to_int,
        "add_position_embedding": True,  # also with RoPE
        "data_parallel_random_init": False,
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "no_save_optim": True,
        "no_save_rng": True,
        "consumed_train_samples": progress.get("consumed_train_samples", 0),
        "consumed_valid_samples": progress.get("consumed_valid_samples", 0),
    }
    saved = progress.get("schedule", {})
    schedule = {theirs: saved[ours] for theirs, ours in SCHEDULE_NAMES.items() if ours in saved}
    return {
        "args": Namespace(**args),
        "checkpoint_version": 3.0,
        "iteration": progress.get("iteration", 0),
        "opt_param_scheduler": schedule | {"num_steps": progress.get("schedule_samples", 0)},
    }
