"""Flags say what they affect, and resumes and exports follow from that alone."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest

from megatron.checkpoint.compare import model_differences
from megatron.checkpoint.hf import config as hf_config
from megatron.checkpoint.megatron_lm.export import _lost
from megatron.config import parse
from megatron.config.effects import LOGITS, affecting, meanings
from megatron.config.flag import flag, flags_of
from megatron.config.idle import idle_fields
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig
from megatron.errors import UserError
from tests.shapes import logical_shapes

SIZES = dict(num_layers=2, hidden_size=32, num_attention_heads=4, seq_length=8, max_position_embeddings=8)
GPT = ModelConfig(**SIZES, padded_vocab_size=16)
LLAMA = replace(GPT, swiglu=True, normalization="RMSNorm", position_embedding_type="rope", disable_bias_linear=True)
DENSE, SPARSE = MoEConfig(), MoEConfig(num_experts=4)
FLAGS = [*flags_of(ModelConfig), *flags_of(MoEConfig)]


def changed(model, moe, **flags):
    sections = [(section, {name: flags[name] for name in flags if hasattr(section, name)}) for section in (model, moe)]
    return [replace(section, **own) for section, own in sections]


def other_values(each, value):
    if ... in each.items:
        return [(2.0,)]
    if each.parse:
        return ["G-" if "pattern" in each.name else "G*"] if each.type is str else [2]
    if choices := getattr(each.type, "__args__", None):
        return [(3, 0)] if each.name == "window_size" else [c for c in choices if c != value]
    return [not value] if each.type is bool else [value * 2 if value else each.type(2)]


def compared(model, moe, **flags):
    return model_differences(SimpleNamespace(model=model, moe=moe), *changed(model, moe, **flags))


def test_every_flag_of_the_model_says_what_it_affects():
    assert [each.option for each in FLAGS if each.affects is None] == []


@pytest.mark.parametrize(
    "model",
    [
        GPT,
        replace(LLAMA, ffn_hidden_size=48, qk_layernorm=True),
        replace(LLAMA, multi_latent_attention=True),
        replace(LLAMA, layer_mixers="GM", mamba_head_dim=4, mamba_num_groups=1),
    ],
)
@pytest.mark.parametrize("moe", [DENSE, SPARSE])
def test_a_flag_that_changes_a_shape_is_one_of_the_tensors(model, moe):
    found = set()
    for each in FLAGS:
        for value in other_values(each, getattr(model if hasattr(model, each.name) else moe, each.name)):
            other = changed(model, moe, **{each.name: value})
            if logical_shapes(*other) != logical_shapes(model, moe):
                assert meanings("tensors", *other) != meanings("tensors", model, moe), each.option
                found.add(each.name)
    assert {"num_layers", "position_embedding_type", "num_experts"} <= found


@pytest.mark.parametrize(
    ("model", "moe", "flags"),
    [
        (GPT, DENSE, dict(ffn_hidden_size=128, kv_channels=8, num_query_groups=2, add_qkv_bias=True)),
        (GPT, DENSE, dict(group_query_attention=True, num_query_groups=4, openai_gelu=True, window_size=(-1, 0))),
        (GPT, DENSE, dict(rotary_base=5.0, moe_router_topk=3, hidden_dropout=0.5, padded_vocab_size=32)),
        (LLAMA, DENSE, dict(max_position_embeddings=99, rope_scaling_factor=2, rotary_seq_len_interpolation_factor=1)),
        (GPT, SPARSE, dict(moe_layer_freq=(1, 1), ffn_hidden_size=7, moe_ffn_hidden_size=128)),
        (GPT, DENSE, dict(window_size=(3, 0), window_attn_skip_freq=1)),
    ],
)
def test_other_words_for_the_same_model_are_no_difference(model, moe, flags):
    assert compared(model, moe, **flags) == ([], [])


@pytest.mark.parametrize(
    "model",
    [
        "",
        "--num-experts 4 --moe-router-score-function sigmoid",
        "--num-experts 4 --position-embedding-type rope --swiglu --window-size 3,0",
        "--position-embedding-type yarn --rotary-scaling-factor 2 --rope-attention-factor 1.5",
        "--position-embedding-type rope --multi-latent-attention",
        "--position-embedding-type rope --multi-latent-attention --qk-layernorm --rotary-scaling-factor 2",
        "--position-embedding-type longrope --kv-channels 2 --longrope-short-factor 1 --longrope-long-factor 2",
    ],
)
def test_a_flag_that_start_up_lists_as_ignored_is_no_difference(model):
    sizes = " ".join(f"--{name.replace('_', '-')} {size}" for name, size in SIZES.items())
    job = parse(f"{sizes} {model} --padded-vocab-size 16 --micro-batch-size 1 --train-iters 1 --lr 1".split())
    tried, idle, lost = 0, idle_fields(job), _lost(job.model, job.moe)
    for each in (each for each in FLAGS if each.name in idle):
        for value in other_values(each, job.flags[each.name]):
            if each.name in idle_fields(other := job.replace(**{each.name: value})):
                assert compared(job.model, job.moe, **{each.name: value}) == ([], []), each.option
                assert _lost(other.model, other.moe) == lost, each.option
                tried += 1
    assert tried > 10


def test_a_difference_names_its_flags_and_both_values():
    assert compared(GPT, DENSE, group_query_attention=True, clip_qkv=2.0) == (
        ["--group-query-attention / --num-query-groups is 4 in the checkpoint and 1 here"],
        ["--clip-qkv is off in the checkpoint and 2.0 here"],
    )
    tensors, logits = compared(LLAMA, DENSE, position_embedding_type="none")
    assert not tensors and logits == ["--position-embedding-type is rope in the checkpoint and none here"]


def test_a_new_flag_is_compared_and_stops_an_export_with_no_other_edit(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Later(ModelConfig):
        logit_cap: float | None = flag(None, "A flag of a later release.", LOGITS)

    monkeypatch.setattr(hf_config, "ModelConfig", Later)
    plain = Later(**SIZES, padded_vocab_size=16)
    assert "logit_cap" in affecting("logits", Later)
    assert compared(plain, DENSE, logit_cap=30.0) == ([], ["--logit-cap is off in the checkpoint and 30.0 here"])
    assert hf_config.config_from_flags(plain, DENSE)["model_type"] == "gpt2"
    with pytest.raises(UserError, match=r"GPT2LMHeadModel, but --logit-cap is off there and 30\.0 here"):
        hf_config.config_from_flags(replace(plain, logit_cap=30.0), DENSE)
