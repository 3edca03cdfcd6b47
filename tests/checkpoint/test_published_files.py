"""Files as they are published: multimodal, quantized, and in the other spellings that `transformers` opens."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from megatron.checkpoint import open_checkpoint
from megatron.checkpoint.hf import stored as stored_files
from megatron.errors import UserError
from tests.checkpoint.runs import RUN, TOKENS, assert_same, keeping, logits, tensors, train
from tests.checkpoint.test_families import random_model, settings_of, some_slow
from tests.checkpoint.test_hugging_face import IDS, stored, theirs, to

VISION = dict(
    hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4
)
SECTIONS = dict(rope_type="default", rope_theta=100.0, partial_rotary_factor=0.75, mrope_section=[1, 1, 1])
MULTIMODAL = {
    "gemma3": dict(text_config=settings_of("gemma3_text"), vision_config=VISION, mm_tokens_per_image=4),
    "mistral3": dict(text_config=settings_of("ministral3"), vision_config=VISION, tie_word_embeddings=False),
    **{
        name: dict(
            text_config=settings_of(f"{name}_text", rope_parameters=SECTIONS),
            vision_config=dict(
                hidden_size=8, intermediate_size=8, depth=1, num_heads=2, out_hidden_size=24, patch_size=2
            ),
        )
        for name in ("qwen3_5", "qwen3_5_moe")
    },
}


def rewrite(folder, weights, **settings):
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("published", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", some_slow(MULTIMODAL, ["mistral3"]))
def test_a_multimodal_models_text_is_trained_and_the_rest_comes_back(on_ranks, tmp_path, name, published):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **json.loads(json.dumps(MULTIMODAL[name])))
    model, first = transformers.AutoModelForImageTextToText.from_config(config).eval(), tmp_path / "hf"
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(first, save_original_format=published)
    (first / "preprocessor_config.json").write_text('{"size": 8}')
    before = stored(first)
    (got,) = on_ranks(1, logits, IDS, RUN, TOKENS, "--load", first)
    torch.testing.assert_close(got, model(input_ids=IDS).logits, atol=1e-5, rtol=0)

    for _ in range(2):  # the second start resumes, without the original
        train(
            RUN,
            TOKENS,
            "--use-checkpoint-args --exit-interval 1 --pretrained-checkpoint",
            first,
            *keeping(tmp_path / "run", 1),
        )
        shutil.rmtree(first, ignore_errors=True)
    out = to("hf", tmp_path / "run", tmp_path / "out")
    after = stored(out)
    assert after.keys() == before.keys() and (out / "preprocessor_config.json").read_text() == '{"size": 8}'
    same = {key for key in before if torch.equal(before[key], after[key])}
    assert same and same == {
        key for key in before if any(part in key for part in ("vision_tower", "visual", "projector"))
    }
    exported, report = type(model).from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    sections = [each.config.text_config.rope_parameters.get("mrope_section") for each in (model, exported)]
    assert sections[0] == sections[1]
    (wanted,) = on_ranks(1, logits, IDS, RUN, TOKENS, "--use-checkpoint-args --load", tmp_path / "run")
    torch.testing.assert_close(exported(input_ids=IDS).logits, wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", some_slow(["minimax_m2", "ernie4_5_moe", "deepseek_v3"], ["minimax_m2"]))
def test_a_model_saved_as_it_is_in_memory_has_the_same_weights(tmp_path, name):
    random_model(name, tmp_path / "hf").save_pretrained(tmp_path / "fused", save_original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in stored(tmp_path / "fused"))
    assert_same(tensors(tmp_path / "fused"), tensors(tmp_path / "hf"))


@pytest.mark.parametrize(("block", "fused"), [([4, 5], False), ([4, 5], True), (None, False)])
def test_fp8_is_each_block_times_its_scale(tmp_path, monkeypatch, block, fused):
    random_model("deepseek_v3", tmp_path / "plain").save_pretrained(tmp_path / "plain", save_original_format=not fused)
    shutil.copytree(tmp_path / "plain", tmp_path / "fp8")
    plain, quantized = stored(tmp_path / "plain"), stored(tmp_path / "plain")
    for key in [key for key in plain if "_proj" in key]:
        *experts, rows, columns = plain[key].shape
        quantized[key] = codes = plain[key].to(torch.float8_e4m3fn)
        if block:
            scales = torch.rand(*experts, -(-rows // block[0]), -(-columns // block[1])) + 0.5
            plain[key] = codes.float() * torch.kron(scales, torch.ones(block))[..., :rows, :columns]
        else:
            scales, quantized[key.replace("weight", "activation_scale")] = torch.rand(()) + 0.5, torch.ones(())
            plain[key] = codes.float() * scales
        quantized[f"{key}_scale_inv"] = scales
    rewrite(tmp_path / "plain", plain)
    rewrite(tmp_path / "fp8", quantized)
    with pytest.raises(UserError, match="float8_e4m3fn, without scales"):
        tensors(tmp_path / "fp8")
    rewrite(tmp_path / "fp8", quantized, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    monkeypatch.setattr(stored_files, "PIECE_BYTES", 80)  # pieces then end inside blocks
    out = to("hf", tmp_path / "fp8", tmp_path / "out")
    assert_same(tensors(out), tensors(tmp_path / "plain"))
    assert "quantization_config" not in (out / "config.json").read_text()
    if block:
        rewrite(tmp_path / "fp8", quantized, quantization_config={"quant_method": "fp8", "weight_block_size": [3, 3]})
        with pytest.raises(UserError, match="has scales of shape"):
            tensors(tmp_path / "fp8")


def test_mxfp4_is_what_transformers_makes_of_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    config = transformers.AutoConfig.for_model(**settings_of("gpt_oss", hidden_size=64, intermediate_size=32))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "mxfp4")
    plain, quantized = stored(tmp_path / "mxfp4"), stored(tmp_path / "mxfp4")
    for key in [key for key in plain if key.endswith("_proj")]:
        experts, inputs, outputs = quantized.pop(key).shape
        blocks = quantized[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
        scales = quantized[f"{key}_scales"] = torch.randint(118, 130, blocks.shape[:3]).byte()
        plain[key] = convert_moe_packed_tensors(blocks, scales).float()
    rewrite(tmp_path / "mxfp4", quantized, quantization_config={"quant_method": "mxfp4"})
    assert_same(stored(to("hf", tmp_path / "mxfp4", tmp_path / "out")), plain)


@pytest.mark.slow
def test_an_adapter_of_a_multimodal_model_fits_it_in_peft(on_ranks, tmp_path):
    import peft

    config = transformers.AutoConfig.for_model("gemma3", **json.loads(json.dumps(MULTIMODAL["gemma3"])))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path / "hf")
    plain = model(input_ids=IDS).logits
    train(RUN, TOKENS, "--lora-rank 2 --pretrained-checkpoint", tmp_path / "hf", *keeping(tmp_path / "run"))
    (wanted,) = on_ranks(1, logits, IDS, RUN, TOKENS, "--use-checkpoint-args --lora-rank 2 --load", tmp_path / "run")
    adapted = peft.PeftModel.from_pretrained(model, to("peft", tmp_path / "run", tmp_path / "peft"))
    assert (wanted - plain).abs().max() > 1e-3
    torch.testing.assert_close(adapted(input_ids=IDS).logits, wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("tied", [True, False])
def test_mistral_3_without_a_word_on_tying_is_tied_unless_its_files_have_a_head(tmp_path, tied):
    settings = json.loads(json.dumps(MULTIMODAL["mistral3"])) | {"tie_word_embeddings": tied}
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model("mistral3", **settings)
    )
    model.save_pretrained(tmp_path / "hf")
    config = json.loads((path := tmp_path / "hf/config.json").read_text())
    del config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"]
    path.write_text(json.dumps(config))
    assert open_checkpoint(str(tmp_path / "hf")).model.tied == tied
    for folder in (tmp_path / "hf", to("hf", tmp_path / "hf", tmp_path / "out")):
        opened = type(model).from_pretrained(folder)
        assert (opened.lm_head.weight is opened.get_input_embeddings().weight) == tied
        assert torch.equal(opened.lm_head.weight, model.lm_head.weight)


def test_kimi_k2_is_deepseek_v3(tmp_path):
    model = random_model("deepseek_v3 Kimi K2", tmp_path / "hf")
    assert not any("warning" in notice for notice in open_checkpoint(str(tmp_path / "hf")).notices)
    torch.testing.assert_close(theirs(to("hf", tmp_path / "hf", tmp_path / "out"))(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        # Nemotron Nano 2 repeats three sizes under Megatron's names, and names modelling code of its own.
        (
            "nemotron_h",
            dict(mamba_num_groups=8, mamba_state_dim=128, num_query_groups=8, auto_map={"AutoModelForCausalLM": "a.B"}),
        ),
        ("ernie4_5_moe", dict(use_rmsnorm=True, moe_capacity=[64, 64, 64], moe_gate="topk", moe_use_aux_free=True)),
    ],
)
def test_published_keys_that_change_nothing_draw_no_refusal_or_warning(tmp_path, name, more):
    transformers.AutoConfig.for_model(**settings_of(name, **more)).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()).items() >= more.items()
    assert open_checkpoint(str(tmp_path)).notices == []


def test_layers_that_we_do_not_train_come_back(tmp_path):
    random_model("ernie4_5_moe", tmp_path / "hf")
    weights = stored(tmp_path / "hf") | {"model.mtp_linear_proj.0.weight": torch.randn(24, 48).bfloat16()}
    rewrite(tmp_path / "hf", weights)
    assert_same(stored(to("hf", to("native", tmp_path / "hf", tmp_path / "ours"), tmp_path / "out")), weights)


def test_untrained_layers_in_fp8_come_back_in_the_models_type(tmp_path):
    random_model("ernie4_5_moe", tmp_path / "hf")
    weights = {key: each.bfloat16() for key, each in stored(tmp_path / "hf").items()}
    name, codes, scale = (
        "model.mtp_linear_proj.0.weight",
        torch.randn(24, 48).to(torch.float8_e4m3fn),
        torch.tensor(0.3),
    )
    plain = {"model.mtp_emb_norm.0.weight": torch.randn(24)}
    fp8 = {"quant_method": "fp8"}
    rewrite(tmp_path / "hf", weights | plain | {name: codes, f"{name}_scale_inv": scale}, quantization_config=fp8)
    back = stored(to("hf", to("native", tmp_path / "hf", tmp_path / "ours"), tmp_path / "out"))
    assert_same({key: back[key] for key in back if ".mtp_" in key}, plain | {name: (codes.float() * scale).bfloat16()})


@pytest.mark.slow
def test_another_xielu_is_refused(tmp_path):
    random_model("apertus", tmp_path)
    rewrite(tmp_path, stored(tmp_path) | {"model.layers.1.mlp.act_fn.beta": torch.tensor(0.6)})
    with pytest.raises(UserError, match=r"act_fn\.beta that is not 0\.5"):
        tensors(tmp_path)
