"""Every tokenizer, exported with every family, against `AutoTokenizer`."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import transformers

from megatron.checkpoint import open_checkpoint
from megatron.config.data import TokenizerConfig
from megatron.config.flag import option
from megatron.data.tokenizers import build_tokenizer
from megatron.errors import UserError
from megatron.tools.convert_checkpoint import main as convert
from tests.checkpoint import tokenizer_zoo
from tests.checkpoint.runs import assert_same, tensors
from tests.checkpoint.test_families import settings_of
from tests.checkpoint.test_hugging_face import BODY, IDS, LLAMA, QWEN_MOE, theirs
from tests.checkpoint.tokenizer_zoo import LIBRARY_MODELS, TEXTS

FAMILIES = {
    "gpt2": BODY,
    "llama": LLAMA,
    "mistral": dict(LLAMA, sliding_window=4),
    "qwen2": LLAMA,
    "qwen2 with a window": dict(LLAMA, use_sliding_window=True, sliding_window=5, max_window_layers=0),
    "qwen2 with odd heads": dict(LLAMA, hidden_size=20, head_dim=4, use_sliding_window=True, max_window_layers=0),
    "qwen3": dict(LLAMA, head_dim=8),
    "mixtral": dict(LLAMA, num_local_experts=2),
    "qwen3_moe": QWEN_MOE,
}
NEWER = ("gemma3_text", "olmo2", "olmo3", "smollm3", "phi3 long", "granite", "qwen2_moe", "gpt_oss", "deepseek_v3")
QUICK = ["bpe", "misnamed"]
SLOW = ["unigram", *LIBRARY_MODELS, "gpt2", "qwen", "no bos", "tiktoken v1", "tiktoken v2", "null"]


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return tokenizer_zoo.make(tmp_path_factory.mktemp("zoo"))


class Models:
    """`models / family` is a folder with a random model, made on first use."""

    def __init__(self, folder):
        self.folder = folder

    def __truediv__(self, name):
        if not (self.folder / name).exists():
            settings = settings_of(name) if name in NEWER else FAMILIES[name] | {"model_type": name.split()[0]}
            config = transformers.AutoConfig.for_model(**settings | {"vocab_size": 720})
            model = transformers.AutoModelForCausalLM.from_config(config)
            for parameter in model.parameters():
                parameter.data += 0.2 * torch.randn_like(parameter)
            model.save_pretrained(self.folder / name)
        return self.folder / name


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))


def export(model, target, tokenizer, capsys, *more):
    """Returns the warnings."""
    given = {name: value for name, value in asdict(tokenizer).items() if value != getattr(TokenizerConfig(), name)}
    flags = [option(name) + ("" if value is True else f"={value}") for name, value in given.items()]
    capsys.readouterr()
    convert(["--load", str(model), "--save", str(target), "--to", "hf", *flags, *more])
    return capsys.readouterr().err


@pytest.mark.parametrize("families", [FAMILIES, pytest.param(NEWER, marks=pytest.mark.slow)], ids=["older", "newer"])
@pytest.mark.parametrize("kind", [*QUICK, *(pytest.param(kind, marks=pytest.mark.slow) for kind in SLOW)])
def test_every_tokenizer_in_every_family_gives_the_training_ids(zoo, models, tmp_path, capsys, kind, families):
    ours = build_tokenizer(zoo[kind])
    texts = ["1 49 149", " 7  0\n", ""] if kind == "null" else TEXTS
    wanted = [ours.encode(text) for text in texts]
    for family in families:
        job = models / family, (folder := tmp_path / family), zoo[kind], capsys
        cannot = family == "qwen2 with odd heads" and kind != "qwen"
        if cannot or kind == "library words" or "unigram" in kind:
            with pytest.raises(UserError, match="would not tokenise as training did"):
                export(*job)
            job += ("--allow-tokenizer-change",)
        said = export(*job)
        assert ("Open it with PreTrainedTokenizerFast" in said) == cannot
        assert ("cannot copy" in said) == (kind == "library words")
        assert ("two cuts of a text tie" in said) == ("unigram" in kind)
        opened = (transformers.PreTrainedTokenizerFast if cannot else transformers.AutoTokenizer).from_pretrained(
            folder
        )
        assert (opened.eos_token_id, len(opened)) == (ours.eod, ours.size), family
        assert ours.pad in (None, opened.pad_token_id)
        assert transformers.AutoConfig.from_pretrained(folder).eos_token_id == ours.eod
        got = opened(texts).input_ids
        if kind == "library words":  # it joins unknown words, which tokenizer.json cannot
            assert opened.encode(" is the object") == ours.encode(" is the object")
            continue
        assert got == wanted, family
        if kind in ("bpe", "unigram", "gpt2", "tiktoken v1", "tiktoken v2"):
            assert [opened.decode(ids) for ids in got] == texts


def test_qwen2_becomes_llama_only_for_another_tokenizer_and_loads_again(zoo, models, tmp_path, capsys):
    assert not export(models / "qwen2", tmp_path / "own", zoo["qwen"], capsys)
    assert "written as LlamaForCausalLM" in export(models / "qwen2", tmp_path / "other", zoo["gpt2"], capsys)
    original = theirs(models / "qwen2")(IDS).logits
    for name, family in (("own", "qwen2"), ("other", "llama")):
        model = theirs(tmp_path / name)
        assert model.config.model_type == family
        torch.testing.assert_close(model(IDS).logits, original, atol=1e-6, rtol=0)
        assert open_checkpoint(str(tmp_path / name)).model == open_checkpoint(str(tmp_path / "own")).model
        assert_same(tensors(tmp_path / name), tensors(models / "qwen2"))
    model.model.layers[1].self_attn.o_proj.bias.data += 1
    model.save_pretrained(tmp_path / "biased")
    with pytest.raises(UserError, match=r"layers\.1\.self_attn\.o_proj\.bias that is not zero"):
        tensors(tmp_path / "biased")


@pytest.mark.parametrize(
    ("settings", "family"),
    [
        ({"tokenizer_class": "Qwen2Tokenizer"}, None),
        ({"tokenizer_class": "Qwen2TokenizerFast", "additional_special_tokens": ["<sep>"]}, "llama"),
        ({}, "qwen3"),
        ({"tokenizer_class": "GPT2Tokenizer"}, "qwen2"),
        ({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "add_bos_token": True}, "gpt2"),
    ],
)
def test_a_vocabulary_with_merges_is_cut_as_its_class_cuts(zoo, models, tmp_path, capsys, settings, family):
    folder = shutil.copytree(models / family, tmp_path / "in") if family else tmp_path
    shutil.copy(zoo["gpt2"].vocab_file, folder)
    shutil.copy(zoo["gpt2"].merge_file, folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    wanted = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    flags = TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(folder))
    assert list(map(build_tokenizer(flags).encode, TEXTS)) == wanted
    if family:
        convert(["--load", str(folder), "--save", str(tmp_path / "ours"), "--to", "native"])
        export(tmp_path / "ours", tmp_path / "out", TokenizerConfig(), capsys)
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(TEXTS).input_ids == wanted


def test_a_sentencepiece_file_keeps_the_chat_settings_beside_it(zoo, models, tmp_path, capsys):
    folder, template = shutil.copytree(models / "llama", tmp_path / "in"), "{{ messages[0].content }}<turn></s>"
    shutil.copy(zoo["bpe"].tokenizer_model, folder / "tokenizer.model")
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"pad_token": "<unk>"}))
    (folder / "added_tokens.json").write_text('{"<turn>": 700}')
    convert(["--load", str(folder), "--save", str(tmp_path / "ours"), "--to", "native"])
    assert not export(tmp_path / "ours", tmp_path / "out", TokenizerConfig(), capsys)
    opened, ours = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), build_tokenizer(zoo["bpe"])
    asked = opened.apply_chat_template([{"role": "user", "content": " Hello"}], return_dict=False)
    assert asked == [*ours.encode("Hello"), 700, ours.eod] and opened.pad_token_id == 0


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bpe", {"add_bos_token": True}),
        ("bpe", {"add_bos_token": False, "add_eos_token": True, "split_special_tokens": True}),
        ("bpe", {"add_bos_token": True, "add_prefix_space": False}),
        ("bpe", {"legacy": True}),
        ("library bpe", {}),
    ],
)
def test_a_folder_with_only_a_sentencepiece_file_keeps_its_settings(zoo, models, tmp_path, capsys, kind, settings):
    folder, texts = shutil.copytree(models / "llama", tmp_path / "in"), ["the object", "<s>old</s>", *TEXTS]
    if kind == "library bpe":  # it has no bytes to fall back on, and transformers drops the characters that it lacks
        texts = ["the object", "a<sep> b", " the other"]
    shutil.copy(zoo[kind].tokenizer_model, folder / "tokenizer.model")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "LlamaTokenizer"}))
    wanted = transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids
    assert list(map(build_tokenizer(open_checkpoint(str(folder)).tokenizer).encode, texts)) == wanted
    assert not export(folder, tmp_path / "out", TokenizerConfig(), capsys)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(texts).input_ids == wanted


@pytest.mark.parametrize(("kind", "text"), [("bpe", "<s>old</s> new"), ("null", "1 49 2")])
def test_an_export_of_an_export_gives_the_same_ids(zoo, models, tmp_path, capsys, kind, text):
    export(models / "llama", tmp_path / "first", zoo[kind], capsys)
    export(tmp_path / "first", tmp_path / "second", TokenizerConfig(), capsys)
    wanted = build_tokenizer(zoo[kind]).encode(text)
    assert build_tokenizer(open_checkpoint(str(tmp_path / "first")).tokenizer).encode(text) == wanted
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "second").encode(text) == wanted


def test_a_unigram_model_is_not_exported_unasked(zoo, models, tmp_path, capsys):
    with pytest.raises(UserError, match=r"two cuts of a text tie.*--allow-tokenizer-change"):
        export(models / "llama", tmp_path / "out", zoo["unigram"], capsys)
    assert not list(tmp_path.iterdir())


def test_a_link_to_an_unrelated_file_is_not_copied(zoo, models, tmp_path, capsys):
    folder = shutil.copytree(models / "llama", tmp_path / "in")
    (folder / "tokenizer.json").symlink_to(Path(zoo["qwen"].tokenizer_model, "tokenizer.json"))
    export(folder, tmp_path / "out", TokenizerConfig(), capsys)
    (tmp_path / "notes").write_text("private")
    (folder / "chat_template.jinja").symlink_to(tmp_path / "notes")
    with pytest.raises(UserError, match=r"chat_template\.jinja is a link to .*notes"):
        export(folder, tmp_path / "again", TokenizerConfig(), capsys)


def test_a_class_whose_rule_we_lack_is_refused(zoo, tmp_path):
    shutil.copy(zoo["gpt2"].vocab_file, tmp_path)
    shutil.copy(zoo["gpt2"].merge_file, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "CLIPTokenizer"}', encoding="utf-8-sig")
    with pytest.raises(UserError, match=r"how CLIPTokenizer cuts text.*save_pretrained"):
        build_tokenizer(TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(tmp_path)))
