"""What travels with a Hugging Face model's weights: its settings, its config's keys, and calls to the hub."""

import json
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fnmatch import fnmatch
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.errors import EntryNotFoundError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megatron.checkpoint import hf, open_checkpoint
from megatron.checkpoint.hf.config import config_from_flags, ignored_settings, model_of
from megatron.checkpoint.hf.families import FAMILIES
from megatron.checkpoint.hf.tokenizer import export_tokenizer
from megatron.config.data import TokenizerConfig
from megatron.data import hub
from megatron.data.tokenizers import build_tokenizer
from megatron.errors import UserError
from tests.checkpoint.runs import GPT, LLAMA_STYLE, RUN, TOKENS, assert_same, keeping, tensors, train
from tests.checkpoint.test_hugging_face import LLAMA, stored, to
from tests.config.test_effects import DENSE
from tests.config.test_effects import GPT as GPT_MODEL
from tests.config.test_effects import LLAMA as LLAMA_MODEL
from tests.trainer.jobs import Processes

SPECIALS = ["<bos>", "<end>", "<turn>", "<pad>"]  # 256 to 259
TEMPLATES = {"default": "{{ messages[0].content }}<turn>", "tools": "<bos>{{ messages[0].content }}"}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_tokenizer(folder, specials=SPECIALS):
    model = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    model.pre_tokenizer, model.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    model.add_special_tokens(specials)
    roles = dict(bos_token="<bos>", eos_token="<end>", pad_token="<pad>", model_max_length=99, padding_side="left")
    transformers.PreTrainedTokenizerFast(tokenizer_object=model, chat_template=TEMPLATES, **roles).save_pretrained(
        folder
    )


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_tokenizer(folder)
    ids = dict(vocab_size=264, bos_token_id=256, eos_token_id=[257, 258], pad_token_id=259, initializer_range=0.05)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA | ids))
    model.generation_config.update(do_sample=True, temperature=0.6, top_p=0.9, suppress_tokens=[256])
    model.save_pretrained(folder)
    return folder


def settings(folder):
    """All that `transformers` makes of a folder, but for the weights and their type."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    names = "special_tokens_map chat_template model_max_length padding_side clean_up_tokenization_spaces"
    found = {name: getattr(tokenizer, name) for name in names.split()}
    found |= {"specials": sorted(tokenizer.all_special_ids), "added": tokenizer.added_tokens_decoder}
    config = transformers.AutoConfig.from_pretrained(folder).to_dict()
    found["config"] = {key: value for key, value in config.items() if key not in ("_name_or_path", "dtype")}
    return found | {"generation": transformers.GenerationConfig.from_pretrained(folder).to_dict()}


@pytest.mark.parametrize("by_file", [pytest.param(False, marks=pytest.mark.slow), True])
def test_settings_outlive_training_a_restart_and_the_original(chat, tmp_path, capsys, by_file):
    first = shutil.copytree(chat, tmp_path / "first")
    for name in ("config.json", "generation_config.json"):  # as Windows saves them
        (first / name).write_text((chat / name).read_text(), "utf-8-sig", newline="\r\n")
    named = ("--tokenizer-type HuggingFaceTokenizer --tokenizer-model", first / "tokenizer.json") * by_file
    for _ in range(2):
        train(
            RUN,
            *named,
            "--use-checkpoint-args --pretrained-checkpoint",
            first,
            *keeping(tmp_path / "run", 1),
            "--exit-interval 1",
        )
        shutil.rmtree(first, ignore_errors=True)
    assert open_checkpoint(str(tmp_path / "run")).progress["iteration"] == 2
    capsys.readouterr()
    out = to("hf", to("native", tmp_path / "run", tmp_path / "ours"), tmp_path / "out")
    assert "warning" not in capsys.readouterr().err
    assert settings(out) == settings(chat) and settings(out)["chat_template"] == TEMPLATES


def test_ids_stay_for_a_larger_tokenizer_and_go_for_another(chat, tmp_path, capsys):
    found = {}
    for name, specials in {"larger": [*SPECIALS, "<new>"], "other": SPECIALS[::-1]}.items():
        save_tokenizer(tmp_path / name, specials)
        flags = ("--tokenizer-type HuggingFaceTokenizer --tokenizer-model", tmp_path / name)
        out = settings(to("hf", chat, tmp_path / f"{name}-out", *flags))
        found[name] = [out[part][f"{role}_token_id"] for part in ("config", "generation") for role in ("eos", "pad")]
        assert out["generation"]["temperature"] == 0.6
        assert ("eos_token_id in generation_config.json" in capsys.readouterr().err) == (name == "other")
    assert found == {"larger": [[257, 258], 259] * 2, "other": [258, 256] * 2}


def test_a_changed_end_token_is_named(chat):
    flags = TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(chat))
    built = build_tokenizer(flags)
    assert export_tokenizer(flags, built, 264, chats=True).warnings == []
    exported = export_tokenizer(flags, replace(built, eod=258), 264, chats=True)
    assert exported.warnings == ["eos_token changes from <end> to <turn>, which ended documents in training"]
    assert exported.settings["eos_token"] == "<turn>"


@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_that_transformers_saves_is_used_or_harmless(family):
    needed = {"num_experts_per_tok": 6} if family == "deepseek_v2" else {}  # it has no default
    config = json.loads(transformers.AutoConfig.for_model(family, **needed).to_json_string())
    assert ignored_settings(config) == []
    assert ignored_settings(config | {"logit_scale": 0.5}) == ["logit_scale '0.5'"]
    for alias, key in type(transformers.AutoConfig.for_model(family)).attribute_map.items():
        if (family, alias) in (("ernie4_5_moe", "num_mtp_layers"), ("glm4_moe_lite", "head_dim")):
            continue  # the first is not trained, and the second is refused unless it equals its key
        for name in (alias, key):
            usual = config.get(key, config.get(alias))
            value = ["full_attention", *usual[1:]] if key == "layer_types" else 2 * usual  # one for each layer
            # Infinity is spelled in JSON in a way that only transformers' own reader of files undoes.
            readable = {other: each for other, each in config.items() if other != "time_step_limit"}
            theirs = transformers.AutoConfig.for_model(**readable | {name: value})
            resolved = {other: each for other, each in config.items() if other != alias} | {key: getattr(theirs, key)}
            assert model_of(config | {name: value}) == model_of(resolved), name


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("gpt2", {"embd_pdrop": 0.0}, "embd_pdrop '0.0'"),
        ("mixtral", {"router_jitter_noise": 0.01}, "router_jitter_noise '0.01'"),
        ("qwen3_moe", {"output_router_logits": True}, "output_router_logits 'True'"),
        ("llama", {"sliding_window": 8}, "sliding_window '8'"),
    ],
)
def test_a_key_that_nothing_follows_is_named(family, change, named):
    assert ignored_settings(json.loads(transformers.AutoConfig.for_model(family, **change).to_json_string())) == [named]


def test_training_and_conversion_both_name_it(chat, tmp_path, capsys):
    path = shutil.copytree(chat, tmp_path / "odd") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"logit_scale": 2}))
    for command in (
        lambda: train(RUN, "--exit-interval 1 --load", path.parent),
        lambda: to("hf", path.parent, tmp_path / "out"),
    ):
        command()
        assert f"nothing here follows logit_scale '2' in {path}" in capsys.readouterr().err


def test_a_key_that_the_models_own_code_may_follow_is_refused(chat, tmp_path):
    own = {"logit_scale": 2, "auto_map": {"AutoModelForCausalLM": "modeling.Own"}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((chat / "config.json").read_text()) | own))
    with pytest.raises(UserError, match=r"logit_scale '2'.*modelling code of its own"):
        open_checkpoint(str(tmp_path))


def test_no_export_is_one_that_transformers_rejects():
    uneven = dict(hidden_size=34, kv_channels=8)
    config = config_from_flags(replace(LLAMA_MODEL, **uneven), DENSE)
    assert transformers.AutoConfig.for_model(**config).architectures == ["MistralForCausalLM"]
    config = config_from_flags(replace(LLAMA_MODEL, **uneven, disable_bias_linear=False), DENSE)
    assert transformers.AutoConfig.for_model(**config).architectures == ["SeedOssForCausalLM"]
    with pytest.raises(UserError, match="needs a --hidden-size that is a multiple of --num-attention-heads"):
        config_from_flags(replace(GPT_MODEL, **uneven), DENSE)


@pytest.mark.parametrize("size", [53, pytest.param(70, marks=pytest.mark.slow)])
def test_new_tokens_start_at_the_mean_on_padding_rows_too(tmp_path, capsys, size):
    job = (GPT, LLAMA_STYLE, "--lr-decay-style constant")
    train(*job, *keeping(tmp_path / "old"), "--exit-interval 2")  # 50 tokens in 56 rows
    more = (*job, f"--vocab-size {size} --lr 0 --exit-interval 1 --pretrained-checkpoint", tmp_path / "old")
    if size == 53:
        with pytest.raises(UserError, match=r"3 tokens are new.*--extend-vocab"):
            train(*more)
    train(*more, "--extend-vocab", *keeping(tmp_path / "new"))
    assert f"{size - 50} new tokens start at the mean of the first 50" in capsys.readouterr().err
    old, new = tensors(tmp_path / "old"), tensors(tmp_path / "new")
    for key in (("weight", "embedding.weight"), ("weight", "output.weight")):
        assert torch.equal(new[key][:50], old[key][:50]) and torch.equal(new[key][size:56], old[key][size:56])
        torch.testing.assert_close(new[key][50:size], old[key][:50].mean(0).expand(size - 50, -1))
    train(*more, "--extend-vocab", *keeping(tmp_path / "new"))  # a restart
    with pytest.raises(UserError, match="--extend-vocab has nothing to do"):
        train(*more, "--extend-vocab --pretrained-checkpoint", tmp_path / "new")


def test_extending_says_so_when_it_cannot_tell_padding_from_tokens(chat, tmp_path, capsys):
    bare = shutil.copytree(chat, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    train(RUN, TOKENS, "--vocab-size 262 --extend-vocab --exit-interval 1 --load", bare)
    assert "cannot tell its padding rows from its tokens" in capsys.readouterr().err


def with_a_hub(repository, scratch, *flags):
    """Trains against a stand-in for the hub's client, which logs each call that would leave the node."""
    cache = scratch / "cache" / "snapshot"

    def fetch(patterns, cached):
        if not cached:
            with (scratch / "calls").open("a") as log:
                log.write(f"{patterns}\n")
            for path in (path for path in repository.rglob("*") if path.is_file()):
                if any(fnmatch(str(name := path.relative_to(repository)), pattern) for pattern in patterns):
                    (cache / name).parent.mkdir(parents=True, exist_ok=True)
                    (cache / name).exists() or os.link(path, cache / name)
        return cache

    def one_file(_, name, local_files_only):
        if not (path := fetch([name], local_files_only) / name).exists():
            raise EntryNotFoundError(name)
        return path

    def snapshot(_, revision, allow_patterns, local_files_only):
        return fetch(allow_patterns, local_files_only)

    with (
        mock.patch.multiple(huggingface_hub, snapshot_download=snapshot, hf_hub_download=one_file),
        mock.patch("tempfile.tempdir", str(scratch)),
    ):
        train(*flags)


@pytest.mark.slow
def test_one_rank_calls_the_hub_and_finds_a_pytorch_file(chat, on_ranks, tmp_path):
    repository = shutil.copytree(chat, tmp_path / "repository")
    torch.save(stored(chat), repository / "pytorch_model.bin")
    (repository / "model.safetensors").unlink()
    flags = (RUN, "--lr 0 --exit-interval 1 --pretrained-checkpoint hf://some/model", *keeping(tmp_path / "run"))
    on_ranks(2, with_a_hub, repository, tmp_path, *flags)
    calls = (tmp_path / "calls").read_text().splitlines()
    assert len(calls) == len(set(calls)) == 3
    assert_same(stored(to("hf", tmp_path / "run", tmp_path / "out")), stored(chat))


def test_a_resume_and_an_export_need_no_hub(chat, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "FRESH_S", -60)
    flags = (GPT.replace(TOKENS, ""), "--tokenizer-type HuggingFaceTokenizer --tokenizer-model hf://some/model")
    for start in range(3):
        with_a_hub(chat, tmp_path, *flags, *keeping(tmp_path / "run", 1), "--exit-interval 1 --save-retain-interval 9")
        assert (tmp_path / "calls").exists() == (start == 0)
        (tmp_path / "calls").unlink(missing_ok=True)
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    opened = transformers.AutoTokenizer.from_pretrained(out := to("hf", tmp_path / "run", tmp_path / "out"))
    assert (opened.chat_template, opened.pad_token_id) == (TEMPLATES, 259)
    assert transformers.AutoConfig.from_pretrained(out).pad_token_id == 259


@pytest.mark.parametrize("cause", ["IncompleteSnapshotError", "RepositoryNotFoundError"])
def test_offline_a_cache_with_only_the_config_and_the_weights_serves(tmp_path, monkeypatch, capsys, cause):
    def snapshot(_, revision, allow_patterns, local_files_only):
        if set(allow_patterns) - {"config.json", "model*.safetensors*"}:
            raise getattr(huggingface_hub.errors, cause).__new__(getattr(huggingface_hub.errors, cause))
        return tmp_path

    (tmp_path / "model.safetensors").touch()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    if cause == "IncompleteSnapshotError":
        assert hf.download("some/model", weights=True) == tmp_path
        assert "some settings of some/model are not in the cache" in capsys.readouterr().err
    else:
        with pytest.raises(UserError, match=cause):
            hf.download("some/model", weights=True)


@pytest.mark.parametrize(("tensor", "depths"), [("eh_proj", 1), ("input_layernorm", None)])
def test_the_hubs_index_tells_of_multi_token_prediction_without_the_weights(tmp_path, monkeypatch, tensor, depths):
    asked = []
    transformers.AutoConfig.for_model("deepseek_v3").save_pretrained(tmp_path)
    index = {"weight_map": {f"model.layers.61.{tensor}.weight": "model-1.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(hub, "snapshot", lambda name, patterns, revision=None: asked.extend(patterns) or tmp_path)
    source = open_checkpoint("hf://some/model")
    assert source.model.mtp_num_layers == depths and not any(fnmatch("model-1.safetensors", each) for each in asked)
    assert any("no tensors for num_nextn_predict_layers" in each for each in source.notices) == (depths is None)


def test_those_who_waited_share_a_failure_and_a_new_start_tries_again(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    calls = []

    def refused(cached):
        calls.append(cached)
        time.sleep(0.5)
        raise UserError("429")

    with ThreadPoolExecutor(4) as pool:
        outcomes = [pool.submit(hub.once_a_node, "request", refused) for _ in range(4)]
    assert [str(each.exception()) for each in outcomes] == ["429"] * 4 and calls == [False]
    assert [hub.once_a_node("request", lambda cached: cached) for _ in range(2)] == [False, True]


def leave_a_note(folder):
    tempfile.tempdir = str(folder)
    hub.once_a_node("request", bool)
    assert len(list(folder.glob("megatron-hub-*"))) == 1


def test_a_note_of_a_download_ends_with_its_process(tmp_path):
    with Processes(tmp_path, 1, leave_a_note, tmp_path) as process:
        process.succeed()
    assert not list(tmp_path.glob("megatron-hub-*"))


@pytest.mark.slow
def test_smollm2_keeps_every_setting_and_its_greedy_text(tmp_path, capsys):
    job = "--seq-length 8 --micro-batch-size 1 --train-iters 1 --lr 0 --optimizer sgd --mock-data --eval-iters 0"
    train(job, "--no-save-optim --pretrained-checkpoint", f"hf://{SMOL}", *keeping(tmp_path / "run"))
    out = to("hf", tmp_path / "run", tmp_path / "out", "--dtype bf16")
    assert "warning" not in capsys.readouterr().err
    assert settings(out) == settings(SMOL)
    assert_same(stored(out), stored(hf.download(SMOL, weights=True)))

    def answer(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        prompt = tokenizer.apply_chat_template(
            question, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=30, do_sample=False)[0])

    text = answer(out)
    assert text == answer(SMOL) and "Paris" in text and text.endswith("<|im_end|>")
