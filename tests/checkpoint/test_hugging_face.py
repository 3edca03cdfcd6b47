"""Hugging Face models in and out, against `transformers`."""

import json
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from megatron.batch import Batch
from megatron.checkpoint import hf, open_checkpoint
from megatron.errors import UserError
from megatron.tools.convert_checkpoint import main as convert
from megatron.tools.generate import GenerateFlags, draw
from megatron.tools.generate import main as generate
from tests.checkpoint.runs import (
    GPT,
    LLAMA_STYLE,
    NO_DROPOUT,
    RUN,
    TOKENS,
    assert_same,
    curve,
    keeping,
    loaded,
    logits,
    names,
    train,
    words,
)
from tests.ranks import run_ranks

IDS = torch.randint(50, (2, 12), generator=torch.Generator().manual_seed(0))
TP2_SEQ = "--tensor-model-parallel-size 2 --input-split-dim seq"
BODY = dict(vocab_size=51, num_hidden_layers=2, hidden_size=24, num_attention_heads=6, max_position_embeddings=16,
            bos_token_id=None, eos_token_id=None)  # fmt: skip
LLAMA = dict(BODY, intermediate_size=20, num_key_value_heads=3)
LLAMA3 = dict(rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0, rope_theta=5e5,
              original_max_position_embeddings=8192)  # fmt: skip
QWEN_MOE = dict(LLAMA, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=12, head_dim=8)
MODELS = {
    "gpt2": ("gpt2", BODY),
    "gpt2 untied": ("gpt2", dict(BODY, tie_word_embeddings=False, activation_function="gelu", n_inner=24)),
    "llama": ("llama", dict(LLAMA, head_dim=16, rope_parameters=LLAMA3, max_position_embeddings=16384)),
    "llama with biases": ("llama", dict(LLAMA, attention_bias=True, mlp_bias=True, tie_word_embeddings=True,
                                        rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0})),
    "mistral": ("mistral", dict(LLAMA, sliding_window=4)),
    "qwen2": ("qwen2", dict(LLAMA, use_sliding_window=True, sliding_window=5, max_window_layers=0)),
    "qwen3": ("qwen3", dict(LLAMA, head_dim=8)),
    "mixtral": ("mixtral", dict(LLAMA, num_local_experts=4)),
    "qwen3_moe": ("qwen3_moe", dict(QWEN_MOE, norm_topk_prob=True)),
    "qwen3_moe in part": ("qwen3_moe", dict(QWEN_MOE, decoder_sparse_step=2)),
}  # fmt: skip


def random_model(name, folder, **saving):
    family, settings = MODELS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving)
    return model.eval()


def theirs(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32, experts_implementation="eager"
    )
    assert not any(report.values()), report
    return model


def stored(folder):
    return {key: tensor for path in Path(folder).glob("*.safetensors") for key, tensor in load_file(path).items()}


def to(form, source, target, *more):
    convert(words("--load", source, "--save", target, "--to", form, *more))
    return target


@pytest.mark.parametrize("name", MODELS)
def test_in_with_the_same_logits_and_out_with_the_same_tensors(on_ranks, tmp_path, monkeypatch, name):
    wanted = random_model(name, tmp_path / "hf", max_shard_size="20KB")(IDS).logits
    layouts = [TP2_SEQ, *(["--expert-model-parallel-size 2"] if "mixtral" in name or "moe" in name else [])]
    for layout in layouts:
        got = on_ranks(2, logits, IDS, RUN, TOKENS, layout, "--load", tmp_path / "hf")[0]
        torch.testing.assert_close(got, wanted, atol=2e-5, rtol=0)
    monkeypatch.setattr(hf.weights, "FILE_BYTES", 30_000)
    back = to("hf", to("native", tmp_path / "hf", tmp_path / "ours"), tmp_path / "back")
    assert_same(stored(back), stored(tmp_path / "hf"))
    torch.testing.assert_close(theirs(back)(IDS).logits, wanted, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "model",
    [
        "--apply-layernorm-1p --squared-relu",
        "--disable-bias-linear",
        f"{LLAMA_STYLE} --num-experts 3 --moe-ffn-hidden-size 8",
    ],
)
def test_a_trained_model_goes_out_with_the_same_logits(on_ranks, tmp_path, model):
    on_ranks(2, train, GPT, model, TP2_SEQ, "--init-method-std 0.2", *keeping(tmp_path / "run"))
    (wanted,) = on_ranks(1, logits, IDS, GPT, model, "--load", tmp_path / "run")
    torch.testing.assert_close(
        theirs(to("hf", tmp_path / "run", tmp_path / "hf"))(IDS).logits, wanted, atol=2e-5, rtol=0
    )
    assert {t.dtype for t in stored(to("hf", tmp_path / "run", tmp_path / "half", "--dtype bf16")).values()} == {
        torch.bfloat16
    }


@pytest.mark.parametrize("model", ["gpt/torch_tp2", "llama/torch_dist", "moe/torch_dist"])
def test_megatrons_checkpoints_go_out_with_megatrons_logits(reference, tmp_path, model):
    expected = load_file((reference / "models" / model).parent / "logits.safetensors")
    got = theirs(to("hf", reference / "models" / model, tmp_path / "hf"))(expected["tokens"]).logits
    torch.testing.assert_close(got, expected["logits"], atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("model", "feature"),
    [
        ("--clip-qkv 2", "--clip-qkv"),
        ("--swiglu", "--normalization is RMSNorm there"),
        (f"{LLAMA_STYLE} --rotary-interleaved --window-size 3,0", "--rotary-interleaved"),
        (
            f"{LLAMA_STYLE} --num-experts 2 --moe-shared-expert-intermediate-size 8 --moe-router-pre-softmax",
            "--moe-(shared-expert-|router-pre-softmax)",
        ),
    ],
)
def test_what_hugging_face_cannot_express_is_named(tmp_path, model, feature):
    train(GPT, model, "--save", tmp_path / "run", "--save-interval 1 --exit-interval 1")
    with pytest.raises(UserError, match=f"Hugging Face cannot express.*{feature}"):
        to("hf", tmp_path / "run", tmp_path / "hf")
    assert names(tmp_path) == ["run"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma2"}, "model_type 'gemma2' .it needs capped logits"),
        ({"model_type": "unheard_of", "alibi": True}, "it needs ALiBi positions"),
        ({"is_causal": False}, "is_causal False"),
        ({"rope_parameters": LLAMA3, "original_max_position_embeddings": 4096}, "rope_scaling.*4096"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "full_attention among RoPE's settings"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, "rope_scaling of type 'dynamic'"),
        ({"rms_norm_eps": float("nan")}, "nan in the place of --norm-epsilon"),
        ({"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]}, "on some layers only"),
        ({"tie_word_embeddings": True}, "lm_head.weight of its own"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers '2'"),
        ({"num_hidden_layers": 10**9}, "from 1 to 10,000"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "holds the tensor model.layers.1"),
        ({"intermediate_size": 22}, r"layers.0.mlp.down.weight is \[24, 20\]"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused(tmp_path, change, message):
    random_model("mistral", tmp_path / "hf")
    path = tmp_path / "hf/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        to("native", tmp_path / "hf", tmp_path / "ours")
    assert names(tmp_path) == ["hf"]


def test_conversion_overwrites_nothing(tmp_path):
    random_model("gpt2", tmp_path)
    with pytest.raises(UserError, match="not an empty folder"):
        to("hf", tmp_path, tmp_path)


def test_a_pytorch_file_loads_like_safetensors(tmp_path):
    model = random_model("gpt2", tmp_path / "hf")
    wanted = stored(tmp_path / "hf")
    (tmp_path / "hf/model.safetensors").unlink()
    torch.save(model.transformer.state_dict(), tmp_path / "hf/pytorch_model.bin")
    assert_same(stored(to("hf", tmp_path / "hf", tmp_path / "back")), wanted)


def test_fine_tuning_restarts_with_no_model_flags(tmp_path):
    random_model("llama", tmp_path / "hf")
    flags = (RUN, TOKENS, "--pretrained-checkpoint", tmp_path / "hf")
    train(*flags, *keeping(tmp_path / "whole"))
    for _ in range(2):
        train(*flags, *keeping(tmp_path / "broken"), "--exit-interval 2")
    assert curve(tmp_path / "broken") == curve(tmp_path / "whole")


TEXT = "the cat sat on the mat, and the dog sat on the cat"


def tokenizer_flags(kind, folder):
    folder.mkdir()
    if kind == "GPTSentencePieceTokenizer":
        import sentencepiece

        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXT]), model_prefix=str(folder / "pieces"), vocab_size=290, model_type="bpe",
            byte_fallback=True, minloglevel=2,
        )  # fmt: skip
        return "--tokenizer-model", folder / "pieces.model"
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], vocab_size=270, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save_model(str(folder), "mine")
    tokenizer.save(str(folder / "mine.json"))
    if kind == "HuggingFaceTokenizer":
        return "--tokenizer-model", folder / "mine.json"
    return "--vocab-file", folder / "mine-vocab.json", "--merge-file", folder / "mine-merges.txt"


@pytest.mark.parametrize("kind", ["GPT2BPETokenizer", "HuggingFaceTokenizer", "GPTSentencePieceTokenizer"])
def test_the_tokenizer_travels_and_greedy_text_is_transformers(tmp_path, capsys, kind):
    from megatron.data.tokenizers import build_tokenizer

    flags = (GPT.replace(TOKENS, ""), LLAMA_STYLE, "--max-position-embeddings 40 --make-vocab-size-divisible-by 1")
    train(*flags, "--tokenizer-type", kind, *tokenizer_flags(kind, tmp_path / "words"), *keeping(tmp_path / "run"))
    (tmp_path / "words").rename(tmp_path / "moved")
    ours = build_tokenizer(open_checkpoint(str(tmp_path / "run")).tokenizer)
    exported = to("hf", tmp_path / "run", tmp_path / "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    assert (tokenizer.encode(TEXT), tokenizer.eos_token_id) == (ours.encode(TEXT), ours.eod)
    wanted = theirs(exported).generate(torch.tensor([ours.encode("the cat")]), max_new_tokens=6, do_sample=False)[0]
    for source in (tmp_path / "run", exported):
        capsys.readouterr()
        generate(["--load", str(source), "--prompt", "the cat", "--max-new-tokens", "6", "--temperature", "0"])
        assert capsys.readouterr().out == ours.decode([i for i in wanted.tolist() if i != ours.eod]) + "\n"


def test_sampling_is_seeded_and_goes_past_the_longest_sequence(tmp_path, capfd):
    train(GPT, *keeping(tmp_path / "run"))

    def text(world, seed):
        capfd.readouterr()
        argv = ["--load", str(tmp_path / "run"), "--prompt", "1 2 3", "--max-new-tokens", "20", "--seed", str(seed)]
        generate(argv) if world == 1 else run_ranks(world, generate, argv)
        return capfd.readouterr().out

    assert text(1, 0) == text(2, 0) != text(1, 1)
    assert text(1, 0).startswith("1 2 3 ") and max(len(text(1, seed).split()) for seed in range(3)) == 23
    for prompt, message in [("1 " * 13, "13 tokens, and the model takes at most 12"), ("cat", "cannot be encoded")]:
        with pytest.raises(UserError, match=message):
            generate(["--load", str(tmp_path / "run"), "--prompt", prompt])


@pytest.mark.parametrize(
    ("limits", "allowed"), [({}, {0, 1, 2, 3}), ({"top_k": 3}, {1, 2, 3}), ({"top_p": 0.6}, {1, 3})]
)
def test_top_k_and_top_p_keep_the_likeliest(limits, allowed):
    scores, generator = torch.tensor([0.1, 0.4, 0.2, 0.3]).log(), torch.Generator().manual_seed(0)
    assert {draw(scores, GenerateFlags(load="", **limits), generator) for _ in range(200)} == allowed


def our_loss(ids, name):
    flags = f"--seq-length {ids.shape[1] - 1} --micro-batch-size 1 --train-iters 1 --lr 0 --optimizer sgd"
    with loaded(flags, NO_DROPOUT, TP2_SEQ, "--load", name) as engine:
        inputs, labels = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()
        return engine.evaluate([Batch(inputs, labels, torch.ones(inputs.shape), torch.arange(inputs.shape[1])[None])])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"]
)
def test_pretrained_models(on_ranks, tmp_path, name):
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(name).encode(" ".join(text.split()))[:257]])
    with torch.no_grad():
        wanted = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(
            ids, labels=ids
        ).loss.item()
    got = on_ranks(2, our_loss, ids, name)[0]
    print(f"{name}: loss {got:.7f}, transformers' {wanted:.7f}")
    assert got == pytest.approx(wanted, abs=1e-4)

    back = to("hf", to("native", name, tmp_path / "ours"), tmp_path / "back")
    original = {key: t for key, t in stored(hf.download(name, weights=True)).items() if not key.endswith(".attn.bias")}
    assert_same({key.removeprefix("transformer."): tensor for key, tensor in stored(back).items()}, original)
    assert transformers.AutoTokenizer.from_pretrained(back).encode(" ".join(text.split()))[:257] == ids[0].tolist()
    with torch.no_grad():
        assert theirs(back)(ids, labels=ids).loss.item() == pytest.approx(wanted, abs=1e-6)
