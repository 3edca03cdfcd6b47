"""Today's families against `transformers`: small models in numbers, and the published configs in their sizes."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

from megatron.batch import Batch
from megatron.checkpoint import open_checkpoint
from megatron.checkpoint.compare import model_differences
from megatron.checkpoint.hf.config import config_from_flags, ignored_settings, model_of, with_settings
from megatron.checkpoint.hf.families import FAMILIES
from megatron.config.flag import flags_of
from megatron.errors import UserError
from megatron.spec.model import describe
from tests.checkpoint.runs import (
    GPT,
    LLAMA_STYLE,
    NO_DROPOUT,
    RUN,
    TOKENS,
    assert_same,
    keeping,
    loaded,
    logits,
    tensors,
    train,
)
from tests.checkpoint.test_hugging_face import IDS, LLAMA, stored, theirs, to
from tests.config.test_effects import changed, other_values
from tests.parallel.exact import BOTH_SPLITS, TP, assemble

CONFIGS = Path(__file__).with_name("configs")
LABELS = IDS.roll(5, 1)
SLIDING, FULL = "sliding_attention", "full_attention"
LENGTH = "original_max_position_embeddings"
SMALL = dict(LLAMA, pad_token_id=None)
WINDOWS = dict(sliding_window=4, layer_types=[SLIDING, FULL])
# At this base and length, a head of 8 has a pair on each side of YaRN's ramp and one on it.
YARN = {"rope_type": "yarn", "factor": 4.0, LENGTH: 64, "beta_fast": 8.0}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.3, 1.9], "long_factor": [1.2, 2.5, 4.0]}
PHI = dict(SMALL, hidden_size=32, num_attention_heads=4, num_key_value_heads=2, partial_rotary_factor=0.75)
DEEPSEEK = dict(SMALL, num_key_value_heads=6, q_lora_rank=10, kv_lora_rank=7, qk_nope_head_dim=6, qk_rope_head_dim=8,
                v_head_dim=5, n_routed_experts=12, num_experts_per_tok=3, n_group=4, topk_group=2,
                moe_intermediate_size=6, first_k_dense_replace=1, rope_theta=100.0)  # fmt: skip
GLM = dict(SMALL, head_dim=8, rope_theta=100.0)
GLM_EXPERTS = dict(n_routed_experts=6, num_experts_per_tok=2, moe_intermediate_size=6, routed_scaling_factor=1.7)
DELTA_NET = dict(SMALL, layer_types=["linear_attention", FULL], linear_num_key_heads=3, linear_num_value_heads=6,
                 linear_key_head_dim=14, linear_value_head_dim=7)  # fmt: skip
QWEN_HYBRID = dict(DELTA_NET, head_dim=8, rms_norm_eps=1e-3, rope_parameters=dict(
    rope_type="default", rope_theta=100.0, partial_rotary_factor=0.75))  # fmt: skip
QWEN_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8, shared_expert_intermediate_size=10)
NEMOTRON = dict(SMALL, head_dim=8, mamba_num_heads=6, mamba_head_dim=5, ssm_state_size=7, n_groups=3, chunk_size=8)
GRANITE_4 = dict(SMALL, layer_types=["mamba", "attention"], mamba_n_heads=6, mamba_d_state=7, mamba_chunk_size=8,
                 shared_intermediate_size=10, residual_multiplier=0.4, attention_multiplier=0.3)  # fmt: skip
# By model_type and a remark. Each has the keys of the published configs, which transformers saves in its newer form.
SMALL_MODELS = {
    "gemma3_text": dict(SMALL, head_dim=8, sliding_window=4, sliding_window_pattern=2, query_pre_attn_scalar=5,
                        rope_theta=100.0, rope_local_base_freq=30.0, rope_scaling=dict(rope_type="linear", factor=3.0)),
    "gpt_oss": dict(SMALL, head_dim=8, sliding_window=4, num_local_experts=4, num_experts_per_tok=2, swiglu_limit=0.9,
                    rope_theta=100.0, rope_scaling=dict(YARN, truncate=False)),
    "deepseek_v3": dict(DEEPSEEK, rope_scaling=dict(YARN, mscale=0.7, mscale_all_dim=1.3)),
    "deepseek_v3 Moonlight": dict(DEEPSEEK, q_lora_rank=None, n_group=1, topk_group=1, n_shared_experts=2,
                                  rms_norm_eps=1e-2),
    "deepseek_v3 Kimi K2": dict(DEEPSEEK, n_group=1, topk_group=1, routed_scaling_factor=2.827,
                                rope_scaling=dict(YARN, beta_fast=1.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0)),
    "deepseek_v3 dense": dict(DEEPSEEK, first_k_dense_replace=2, rope_scaling=dict(YARN, mscale_all_dim=0.8)),
    "deepseek_v3 unshared": dict(DEEPSEEK, first_k_dense_replace=0, n_shared_experts=0, num_experts_per_tok=4),
    "olmo2": SMALL,
    "olmo3": dict(SMALL, **WINDOWS, head_dim=8, rope_scaling=dict(YARN, attention_factor=1.3)),
    "olmo3 at another base": dict(SMALL, **WINDOWS, head_dim=8, rope_theta=100.0, rope_scaling=YARN),
    "olmo3 with scaled windows": dict(SMALL, **WINDOWS, head_dim=8, rope_parameters={
        FULL: dict(YARN, rope_theta=100.0), SLIDING: dict(YARN, rope_theta=30.0)}),
    "smollm3": dict(SMALL, no_rope_layer_interval=2, use_sliding_window=True, sliding_window=4, rope_theta=100.0),
    "phi3 long": dict(PHI, **{LENGTH: 8}, rope_scaling=LONGROPE, sliding_window=5),
    "phi3 short": dict(PHI, **{LENGTH: 12}, rope_scaling=LONGROPE),
    "granite": dict(SMALL, embedding_multiplier=3.0, residual_multiplier=0.4, attention_multiplier=0.3,
                    logits_scaling=4.9, tie_word_embeddings=True),
    "qwen2_moe": dict(SMALL, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=12, use_sliding_window=True,
                      shared_expert_intermediate_size=10, sliding_window=4),
    "qwen3 with YaRN": dict(SMALL, head_dim=8, rope_theta=100.0, rope_scaling=dict(YARN, mscale=0.5),
                            use_sliding_window=True, sliding_window=4, max_window_layers=1),
    "deepseek_v2": dict(DEEPSEEK, topk_method="group_limited_greedy", num_experts_per_tok=4, kv_lora_rank=8,
                        routed_scaling_factor=3.0, rope_scaling=dict(YARN, mscale=0.7, mscale_all_dim=0.7)),
    "deepseek_v2 Lite": dict(DEEPSEEK, q_lora_rank=None, kv_lora_rank=8, topk_method="greedy"),
    "glm4": GLM,
    "glm4_moe": dict(GLM, **GLM_EXPERTS, attention_bias=True, use_qk_norm=True),
    "glm4_moe_lite": dict(DEEPSEEK, n_group=1, topk_group=1),
    "minimax_m2": dict(GLM, rotary_dim=4, num_local_experts=4, num_experts_per_tok=2),
    "ernie4_5": dict(GLM, use_bias=True),
    "ernie4_5_moe": dict(SMALL, moe_num_experts=6, moe_k=2, moe_intermediate_size=6, rope_theta=100.0),
    "seed_oss": dict(GLM, attention_dropout=0.0, residual_dropout=0.0),
    "olmoe": dict(SMALL, num_experts=4, num_experts_per_tok=2),
    "exaone4": dict(GLM, **WINDOWS, sliding_window_pattern="LG"),
    "exaone4 without windows": dict(GLM, sliding_window=None, layer_types=[FULL, FULL]),
    "ministral3": dict(SMALL, head_dim=8, rope_parameters=YARN | {
        LENGTH: 4, "rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}),
    "apertus": dict(SMALL, rope_scaling={"rope_type": "default"}, rope_theta=100.0),
    "qwen3_5_text": QWEN_HYBRID,
    "qwen3_5_moe_text": QWEN_HYBRID | QWEN_EXPERTS,
    "qwen3_next": dict(QWEN_HYBRID, **QWEN_EXPERTS, mlp_only_layers=[1]),
    "olmo_hybrid": DELTA_NET,
    "olmo_hybrid without RoPE": dict(DELTA_NET, rope_parameters={"rope_theta": None}, linear_allow_neg_eigval=False),
    "olmo_hybrid with null for RoPE": dict(DELTA_NET, rope_parameters=None),
    "nemotron_h": dict(NEMOTRON, hybrid_override_pattern="M*E-", num_hidden_layers=4, n_routed_experts=6, n_group=3,
                       topk_group=2, moe_intermediate_size=6, moe_shared_expert_intermediate_size=10,
                       routed_scaling_factor=2.5, layer_norm_epsilon=1e-2),
    "granitemoehybrid": dict(GRANITE_4, num_local_experts=4, position_embedding_type="nope"),
    "granitemoehybrid dense": dict(GRANITE_4, num_local_experts=0, mamba_n_groups=2, position_embedding_type="rope"),
    "granitemoehybrid without Mamba": dict(GRANITE_4, layer_types=["attention"] * 2, num_local_experts=4),
    "lfm2": dict(SMALL, full_attn_idxs=[1], block_ff_dim=40, block_multiple_of=7, block_ffn_dim_multiplier=0.8),
    "lfm2_moe": dict(SMALL, layer_types=["conv", FULL], num_dense_layers=1, num_experts=4, num_experts_per_tok=2,
                     moe_intermediate_size=6, conv_L_cache=4),
}  # fmt: skip
QUICK = ("qwen3_next", "nemotron_h", "gemma3_text", "gpt_oss", "deepseek_v3", "ernie4_5_moe", "apertus")


def some_slow(names, quick=QUICK):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def settings_of(name, **more):
    """A copy, since transformers writes into RoPE's settings."""
    return json.loads(json.dumps(SMALL_MODELS[name] | {"model_type": name.split()[0]} | more))


def random_model(name, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings_of(name))
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for key, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if not re.search(r"inv_freq|embed_scale|act_fn\.(beta|eps)", key):
            tensor.data += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    if name.endswith("Kimi K2"):  # transformers knows this model_type only through the code that it names
        own = {"model_type": "kimi_k2", "auto_map": {"AutoModelForCausalLM": "its.Own"}}
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    return model.eval()


def one_pass(*flags):
    with loaded(RUN, TOKENS, "--micro-batch-size 2 --global-batch-size 2", *flags) as engine:
        loss = engine.backward([Batch(IDS, LABELS, torch.ones(IDS.shape), torch.arange(12).expand(2, 12))], 0)
        return engine.logits(IDS), loss, engine.gradients()


def packed_loss(*flags):
    """The loss of rows that each hold two documents, of 5 and 7 tokens."""
    starts = torch.tensor([0] * 5 + [5] * 7).expand(2, 12)
    with loaded(RUN, TOKENS, "--micro-batch-size 2 --global-batch-size 2 --reset-attention-mask", *flags) as engine:
        return engine.backward([Batch(IDS, LABELS, torch.ones(IDS.shape), torch.arange(12).expand(2, 12), starts)], 0)


@pytest.mark.parametrize("name", some_slow(SMALL_MODELS))
def test_logits_loss_and_gradients_are_transformers_and_an_export_gives_them_back(on_ranks, tmp_path, name):
    model = random_model(name, tmp_path / "hf")
    wanted = model(IDS).logits
    loss = F.cross_entropy(wanted.flatten(0, 1), LABELS.flatten())
    apart = torch.cat([model(document).logits for document in IDS.split([5, 7], 1)], 1)
    packed = on_ranks(2, packed_loss, TP, "2", BOTH_SPLITS["seq"], "--load", tmp_path / "hf")[0]
    assert packed.item() == pytest.approx(F.cross_entropy(apart.mT, LABELS).item(), abs=1e-5)
    loss.backward()
    for parameter in model.parameters():  # saved as a model, the gradients get our names
        parameter.data = parameter.data if parameter.grad is None else parameter.grad
    model.save_pretrained(tmp_path / "gradients")
    gradients = {key: each for (_, key), each in tensors(tmp_path / "gradients").items() if "expert_bias" not in key}
    assert sum(map(torch.numel, gradients.values())) == model.num_parameters(only_trainable=True)
    assert wanted.std() > 0.1

    for split in BOTH_SPLITS.values():
        outcomes = on_ranks(2, one_pass, TP, "2", split, "--load", tmp_path / "hf")
        got = assemble([shard for *_, shards in outcomes for shard in shards])
        gaps = outcomes[0][0] - wanted, outcomes[0][1] - loss, torch.cat([(got[n] - gradients[n]).ravel() for n in got])
        print(f"{name}: logits, loss and gradients differ by", *(f"{gap.abs().max():.1e}" for gap in gaps))
        torch.testing.assert_close(outcomes[0][0], wanted, atol=1e-5, rtol=0)
        assert outcomes[0][1].item() == pytest.approx(loss.item(), abs=1e-5)
        torch.testing.assert_close(got, gradients, atol=1e-5, rtol=0)

    back = to("hf", to("native", tmp_path / "hf", tmp_path / "ours"), tmp_path / "back")
    saved = stored(tmp_path / "hf")
    if name.startswith("olmo_hybrid"):  # transformers saves this norm under the name that the recurrent layers have
        saved["model.layers.1.post_attention_layernorm.weight"] = saved.pop(
            "model.layers.1.feedforward_layer_norm.weight"
        )
    assert_same(stored(back), saved)
    exported = theirs(back)
    assert type(exported) is type(model)
    torch.testing.assert_close(exported(IDS).logits, wanted, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_the_published_spelling_is_the_model_that_transformers_makes_of_it(name):
    saved = json.loads(transformers.AutoConfig.for_model(**settings_of(name)).to_json_string())
    assert model_of(settings_of(name)) == model_of(saved) and ignored_settings(saved) == []


@pytest.mark.slow
@pytest.mark.parametrize("thirds", [True, False])
def test_olmos_convolutions_are_read_however_transformers_saves_them(on_ranks, tmp_path, monkeypatch, thirds):
    monkeypatch.setitem(SMALL_MODELS, "olmo_hybrid", dict(DELTA_NET, linear_value_head_dim=10))
    model = random_model("olmo_hybrid", tmp_path / "first")
    model.save_pretrained(tmp_path / "hf", save_original_format=thirds)
    (got,) = on_ranks(1, logits, IDS, RUN, TOKENS, "--load", tmp_path / "hf")
    torch.testing.assert_close(got, model(IDS).logits, atol=1e-5, rtol=0)
    back = to("hf", to("native", tmp_path / "hf", tmp_path / "ours"), tmp_path / "back")
    assert len(stored(back)["model.layers.0.linear_attn.v_conv1d.weight"]) == 60
    torch.testing.assert_close(theirs(back)(IDS).logits, model(IDS).logits, atol=1e-6, rtol=0)


def published(name, folder):
    config = json.loads((CONFIGS / f"{name}.json").read_text())
    (folder / "config.json").write_text(json.dumps(config))
    config.pop("quantization_config", None)  # transformers counts the parameters of the plain model
    if "text_config" in config:
        return config["text_config"] | {"tie_word_embeddings": config["tie_word_embeddings"]}
    return config | {"model_type": config["model_type"].replace("kimi_k2", "deepseek_v3")}


@pytest.mark.parametrize("name", some_slow(sorted(path.stem for path in CONFIGS.glob("*.json")), ["gemma-3-1b-it"]))
def test_a_published_config_passes_the_dry_run_with_transformers_count(tmp_path, capsys, name):
    config = published(name, tmp_path)
    job = "--seq-length 4096 --micro-batch-size 1 --train-iters 1 --lr 1e-5 --bf16 --mock-data"
    train("--dry-run --world-size 8", TP, "2", job, "--pretrained-checkpoint", tmp_path)
    said = capsys.readouterr()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    assert re.search(r"([\d,]+) parameters", said.out)[1] == f"{model.num_parameters():,}"

    source = open_checkpoint(str(tmp_path))
    again = config_from_flags(source.model, source.moe, prefer=config["model_type"])
    assert again["model_type"] == config["model_type"]
    resaved = json.loads(transformers.AutoConfig.for_model(**again).to_json_string())
    assert model_differences(source, *model_of(resaved)) == ([], [])


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.json")), ids=lambda path: path.stem)
def test_a_published_config_draws_no_warning(path):
    assert ignored_settings(json.loads(path.read_text())) == []


def test_lfm2s_export_has_every_key_of_its_width():
    earlier = json.loads((CONFIGS / "LFM2.5-1.2B.json").read_text())
    again = with_settings(config_from_flags(*model_of(earlier), prefer="lfm2"), earlier)
    assert {key for key in earlier if key.startswith("block_")} <= again.keys()
    assert again["block_ff_dim"] == again["intermediate_size"] == 8192 and not again["block_auto_adjust_ff_dim"]


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention True"),
        ("gemma3_text", {"quantization_config": {"quant_method": "awq"}}, "quant_method 'awq'.* fp8 or mxfp4"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv 8.0"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob True"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}, "mlp_layer_types"),
        ("seed_oss", {"attention_out_bias": True}, "only some of attention_bias"),
        ("gemma3_text", {"rope_parameters": {SLIDING: YARN}}, "one RoPE scaling for windowed layers and another"),
        ("gemma3_text", {"query_pre_attn_scalar": 0}, "a setting of the wrong type"),
        ("olmo3", {"layer_types": [FULL, "linear_attention"]}, "layers of type 'linear_attention'"),
        ("olmo3", {"layer_types": [FULL]}, "1 layer_types for 2 layers"),
        ("olmo3", {"rope_scaling": dict(YARN, truncate=False)}, "truncate"),
        ("nemotron_h", {"moe_latent_size": 8}, "moe_latent_size 8"),
        ("nemotron_h", {"time_step_limit": [0.0, 2.0]}, "time_step_limit"),
        ("lfm2", {"conv_bias": True}, "conv_bias True"),
        ("qwen3_next", {"layer_types": [SLIDING, FULL]}, "layers of type 'sliding_attention'"),
        ("olmo2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("phi3 long", {"rope_scaling": dict(LONGROPE, long_mscale=1.2)}, "long_mscale among RoPE's settings"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha 1.0"),
        ("deepseek_v3", {"norm_topk_prob": False}, "norm_topk_prob False"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave False"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ("deepseek_v3", {"head_dim": 14}, "head_dim 14"),
    ],
)
def test_a_feature_that_we_lack_is_named(tmp_path, name, change, named):
    (tmp_path / "config.json").write_text(json.dumps(settings_of(name) | change))
    with pytest.raises(UserError, match=named):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("model_type", "named"),
    [
        ("jamba", "it needs Mamba-1 layers; "),
        ("glm_moe_dsa", "it needs sparse attention; "),
        ("starcoder2", ""),
    ],
)
def test_another_family_is_refused_with_what_it_is_known_to_need(tmp_path, model_type, named):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=rf"\({named}we do not read this family"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "change", "needed"),
    [
        ("gpt_oss", {"num_experts": None}, "--num-experts"),
        ("qwen2_moe", {"moe_shared_expert_intermediate_size": None}, "--moe-shared-expert-intermediate-size"),
    ],
)
def test_a_family_is_not_written_without_a_part_that_it_always_has(name, change, needed):
    with pytest.raises(UserError, match=f"cannot express .*{needed}"):
        config_from_flags(*changed(*model_of(settings_of(name)), **change))


@pytest.mark.slow
def test_a_tensor_that_joins_several_of_ours_must_have_their_size(tmp_path):
    random_model("phi3 long", tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_key_value_heads": 1}))
    with pytest.raises(UserError, match=r"qkv_proj.weight is \[64, 32\] in .* calls for \[48, 32\]"):
        tensors(tmp_path)


LATENT = (
    f"{LLAMA_STYLE} --num-query-groups 6 --multi-latent-attention --qk-layernorm --norm-epsilon 1e-6 --q-lora-rank 9 "
    "--kv-lora-rank 7 --qk-head-dim 4 --qk-pos-emb-head-dim 4 --v-head-dim 5"
)
SIGMOID = "--num-experts 4 --moe-ffn-hidden-size 6 --moe-router-score-function sigmoid"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "family"),
    [
        ("--window-size 3,0 --window-attn-skip-freq 2 --position-embedding-type yarn --rotary-scaling-factor 3 "
         "--mscale 0.5 --apply-layernorm-1p", "smollm3"),
        ("--logits-multiplier 0.19 --embedding-multiplier 2", "granite"),
        ("--rotary-percent 0.5", "phi3"),
        ("--geglu --norm-placement both --qk-layernorm --embedding-multiplier 4.8989795", "gemma3_text"),
        ("--quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 1 --softmax-type learnable --num-experts 2",
         "gpt_oss"),
        (f"{LATENT} {SIGMOID} --rotary-scaling-factor 3", "deepseek_v3"),
    ],
)  # fmt: skip
def test_a_model_trained_here_finds_its_family(on_ranks, tmp_path, flags, family):
    model = f"{LLAMA_STYLE} {flags}".replace("--swiglu", "" if "geglu" in flags else "--swiglu")
    train(GPT, model, "--init-method-std 0.2 --lr 0.05", *keeping(tmp_path / "run"))
    (wanted,) = on_ranks(1, logits, IDS, GPT, model, "--finetune --load", tmp_path / "run")
    exported = theirs(to("hf", tmp_path / "run", tmp_path / "hf"))
    assert exported.config.model_type == family
    torch.testing.assert_close(exported(IDS).logits, wanted, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_deepseeks_multi_token_prediction_is_transformers_and_can_be_left_out(on_ranks, tmp_path):
    from transformers.modeling_layers import MtpModel  # slow, and every rank imports this file

    model = f"{LATENT} {SIGMOID} --moe-router-enable-expert-bias --moe-shared-expert-intermediate-size 6"
    train(GPT, model, NO_DROPOUT, "--mtp-num-layers 1 --init-method-std 0.2 --lr 0.05", *keeping(tmp_path / "run"))
    out = to("hf", tmp_path / "run", tmp_path / "hf")
    weights = {key: each for key, each in tensors(tmp_path / "run").items() if key[0] == "weight"}
    assert_same(tensors(out), weights)

    trunk = transformers.AutoModelForCausalLM.from_pretrained(out, experts_implementation="eager")
    trunk._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\..*"]  # where it looks for them; 61 by default
    ahead = MtpModel.from_pretrained(trunk)
    hidden = trunk.model(IDS).last_hidden_state
    later = ahead.forward_layer(0, hidden[:, :-1], torch.arange(11).expand(2, 11), None, IDS[:, 1:])
    losses = [F.cross_entropy(trunk.lm_head(x).mT, y) for x, y in ((hidden, LABELS), (later, LABELS[:, 1:]))]
    (losses[0] + 0.1 * losses[1]).backward()
    got = assemble([shard for *_, shards in on_ranks(2, one_pass, TP, "2 --load", out) for shard in shards])
    layer = ahead.layers[0]
    for name, module in {
        "embedding": trunk.model.embed_tokens,
        "layers.2.embedding_norm": layer.enorm,
        "layers.2.hidden_norm": layer.hnorm,
        "layers.2.join": layer.eh_proj,
        "layers.2.moe.router": layer.mtp_block.mlp.gate,
        "layers.2.final_norm": layer.post_norm,
    }.items():
        assert module.weight.grad.abs().max() > 1e-4
        torch.testing.assert_close(got[f"{name}.weight"], module.weight.grad, atol=1e-6, rtol=0)

    path = out / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_nextn_predict_layers": 0}))
    assert_same(tensors(out), {key: each for key, each in weights.items() if "layers.2." not in key[1]})


@pytest.mark.slow
def test_another_family_leaves_multi_token_prediction_behind(on_ranks, tmp_path, capsys):
    flags = (GPT, LLAMA_STYLE, "--mtp-num-layers 1")
    train(*flags, "--init-method-std 0.2", *keeping(tmp_path / "run"))
    (wanted,) = on_ranks(1, logits, IDS, *flags, "--load", tmp_path / "run")
    out = to("hf", tmp_path / "run", tmp_path / "hf")
    assert "those layers are left behind" in capsys.readouterr().err
    torch.testing.assert_close(theirs(out)(IDS).logits, wanted, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_new_run_may_add_or_drop_multi_token_prediction(on_ranks, tmp_path, capsys):
    def start(folder, *flags):
        """The weights that a run begins with."""
        on_ranks(2, train, *flags, "--lr 0 --moe-router-bias-update-rate 0", *keeping(tmp_path / folder))
        return {key: each for key, each in tensors(tmp_path / folder).items() if key[0] == "weight"}

    random_model("deepseek_v3", tmp_path / "hf")
    pretrained, job = tensors(tmp_path / "hf"), (RUN, TOKENS, "--train-iters 2 --pretrained-checkpoint")
    added = start("added", *job, tmp_path / "hf", "--mtp-num-layers 2 --pipeline-model-parallel-size 2")
    assert_same({key: added[key] for key in pretrained}, pretrained)
    new = {key[1]: added[key] for key in added.keys() - pretrained.keys()}
    assert {name.split(".")[1] for name in new} == {"2", "3"}
    assert new["layers.3.join.weight"].std().item() == pytest.approx(0.02, rel=0.1)
    assert new["layers.3.final_norm.weight"].eq(1).all() and not new["layers.3.moe.router.expert_bias"].any()
    assert_same(start("again", *job, tmp_path / "hf", "--mtp-num-layers 2", TP, "2"), added)

    out = to("hf", tmp_path / "added", tmp_path / "out")
    assert json.loads((out / "config.json").read_text())["num_nextn_predict_layers"] == 2
    assert_same(start("dropped", *job, out, "--mtp-num-layers 0 --zero-stage 3"), pretrained)
    capsys.readouterr()
    train("--dry-run", *job, out, "--mtp-num-layers 1")
    said = "".join(capsys.readouterr())
    count = sum(each.numel() for name, each in new.items() if "layers.2." in name and "expert_bias" not in name)
    assert "and 1 here, so the spare layers are left behind" in said and f"adds 1 layer, with {count:,} of" in said
    with pytest.raises(UserError, match="--mtp-num-layers is 2 in the checkpoint and 1 here"):
        train(*job, out, "--mtp-num-layers 1 --use-checkpoint-args --load", tmp_path / "added")


@pytest.mark.parametrize("name", some_slow(SMALL_MODELS, quick=()))
def test_no_flag_slips_through_an_export(name):
    """Changes each flag in turn. If the export goes through, the model that it describes must be built the same."""
    model, moe = model_of(settings_of(name))
    refused = set()
    for each in (*flags_of(type(model)), *flags_of(type(moe))):
        if each.affects.on not in ("tensors", "logits") or each.name in ("num_layers", "mtp_num_layers"):
            continue
        for value in other_values(each, getattr(model if hasattr(model, each.name) else moe, each.name)):
            other = changed(model, moe, **{each.name: value})
            if other[0].problems() or other[1].problems():
                continue
            try:
                config = config_from_flags(*other)
            except UserError as error:
                assert "cannot express" in str(error)
                refused.add(each.name)
                continue
            saved = json.loads(transformers.AutoConfig.for_model(**config).to_json_string())
            if each.name not in FAMILIES[config["model_type"]].folded:
                assert built(*model_of(saved)) == built(*other), (each.option, value)
    assert {"normalization", "softmax_type", "apply_residual_connection_post_layernorm"} & refused


def built(model, moe):
    """All that the modules are made from, with numbers to six digits."""
    text = repr((describe(model, moe), model.embedding_multiplier, model.residual_multiplier, model.logits_multiplier))
    return re.sub(r"\d+\.\d*(e-?\d+)?", lambda number: f"{float(number[0]):.6g}", text)
