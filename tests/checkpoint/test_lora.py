"""Runs with LoRA: their checkpoints, and their adapters in and out of PEFT's files, against PEFT itself."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron.batch import Batch
from megatron.checkpoint import open_checkpoint
from megatron.config import parse
from megatron.errors import UserError
from megatron.job.origin import find_origin
from megatron.spec.adapters import is_factor
from megatron.tools.generate import main as generate
from megatron.tools.selfcheck.compare import copies
from tests.checkpoint import test_hugging_face as hugging_face
from tests.checkpoint.runs import (
    GPT,
    NO_DROPOUT,
    RUN,
    TOKENS,
    assert_same,
    curve,
    keeping,
    loaded,
    logits,
    tensors,
    train,
    words,
)
from tests.checkpoint.test_hugging_face import BODY, IDS, LLAMA, random_model, theirs, to
from tests.parallel.exact import CP, EP, PP, TP, assemble

peft = pytest.importorskip("peft")

JOB = f"{RUN} {TOKENS} {NO_DROPOUT} --use-checkpoint-args"
LORA = "--lora-rank 2 --lora-alpha 3"
MASK = (torch.arange(12) >= torch.tensor([[7], [9]])).float()  # the first half of each row has nothing to train
LABELS = IDS.roll(-1, 1)
MORE_MODELS = {
    "phi3": ("phi3", dict(LLAMA, pad_token_id=None)),
    "gpt_oss": ("gpt_oss", dict(LLAMA, head_dim=8, num_local_experts=4, num_experts_per_tok=2, sliding_window=4)),
    "deepseek": ("deepseek_v3", dict(BODY, num_key_value_heads=6, intermediate_size=20, moe_intermediate_size=8,
        n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1, first_k_dense_replace=1, q_lora_rank=7,
        kv_lora_rank=5, qk_rope_head_dim=4, qk_nope_head_dim=6, v_head_dim=7)),
}  # fmt: skip


def tuned(on_ranks, folder, name, *more):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hugging_face, "MODELS", hugging_face.MODELS | MORE_MODELS)
        random_model(name, folder / "base")
    on_ranks(2, train, JOB, LORA, *more, "--pretrained-checkpoint", folder / "base", *keeping(folder / "run"))
    return folder


@pytest.fixture(scope="module")
def llama(on_ranks, tmp_path_factory):
    return tuned(on_ranks, tmp_path_factory.mktemp("llama"), "llama", f"{TP} 2")


def with_peft(base, adapter):
    return peft.PeftModel.from_pretrained(theirs(base), adapter, is_trainable=True).eval()


def loss_and_gradients(*parts):
    with loaded(*parts) as engine:
        batch = Batch(IDS, LABELS, MASK, torch.arange(12).expand(2, 12))
        return engine.backward([batch, batch], 0).item(), copies(engine.gradients())


def factors_in(folder):
    return {name: each for (kind, name), each in tensors(folder).items() if kind == "weight" and is_factor(name)}


def assert_like_peft(on_ranks, folder, layouts):
    adapter = to("peft", folder / "run", folder / "adapter")
    model = with_peft(folder / "base", adapter)
    scores = model(IDS).logits
    loss = (torch.nn.functional.cross_entropy(scores.mT, LABELS, reduction="none") * MASK).sum() / MASK.sum()
    loss.backward()
    # PEFT's gradients get our names by way of an adapter's file.
    gradients = {key.replace(".default", ""): each.grad for key, each in model.named_parameters() if each.requires_grad}
    assert gradients.keys() == load_file(adapter / "adapter_model.safetensors").keys()
    save_file(gradients, shutil.copytree(adapter, folder / "gradients") / "adapter_model.safetensors")
    ours, written, wanted = (factors_in(folder / each) for each in ("run", "adapter", "gradients"))
    for layout in layouts:
        found = on_ranks(2, loss_and_gradients, JOB, layout, "--finetune --load", folder / "run")
        assert found[0][0] == pytest.approx(loss.item(), rel=1e-5), layout
        got = assemble([shard for _, shards in found for shard in shards])
        assert got.keys() == ours.keys()
        for a in (name for name in ours if name.endswith("_a")):
            b = a.removesuffix("a") + "b"
            block = [torch.equal(each, ours[a]) for each in written[a].split(2)].index(True)  # of a fused adapter
            for name, expected in ((a, wanted[a].split(2)[block]), (b, wanted[b].split(2, 1)[block])):
                torch.testing.assert_close(got[name].float(), expected, atol=2e-6, rtol=2e-4, msg=f"{name} at {layout}")
    torch.testing.assert_close(
        theirs(to("hf", folder / "run", folder / "merged"))(IDS).logits, scores, atol=3e-5, rtol=0
    )
    torch.testing.assert_close(on_ranks(2, logits, IDS, JOB, f"{TP} 2 --load", adapter)[0], scores, atol=3e-5, rtol=0)


def test_a_llama_is_peft_s_in_every_layout(on_ranks, llama):
    splits = [f"{TP} 2 --input-split-dim {dim}" for dim in ("batch", "seq")]
    assert_like_peft(on_ranks, llama, [*splits, f"{CP} 2", f"{PP} 2", "--zero-stage 3"])
    config = json.loads((llama / "adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["base_model_name_or_path"]) == (2, 3, str(llama / "base"))
    assert config["target_modules"] == sorted(f"{stem}_proj" for stem in ("q", "k", "v", "o", "gate", "up", "down"))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3_moe", f"{EP} 2"),
        pytest.param("mixtral", f"{EP} 2 --lora-targets up", marks=pytest.mark.slow),
        pytest.param("gpt_oss", f"{TP} 2", marks=pytest.mark.slow),
        pytest.param("deepseek", f"{TP} 2", marks=pytest.mark.slow),
        pytest.param("phi3", f"{TP} 2 --lora-targets q v gate_up_proj", marks=pytest.mark.slow),
        pytest.param("gpt2", f"{PP} 2", marks=pytest.mark.slow),
    ],
)
def test_experts_and_fused_projections_are_peft_s(on_ranks, tmp_path, name, flags):
    assert_like_peft(on_ranks, tuned(on_ranks, tmp_path, name, flags), [flags])


def test_a_checkpoint_holds_only_adapters_and_resumes_and_samples(on_ranks, llama, tmp_path, capsys):
    last = llama / "run/iter_0000004"
    manifest, stored = (json.loads((last / name).read_text()) for name in ("checkpoint.json", "pieces.json"))
    assert all(is_factor(name) for named in stored["tensors"].values() for name in named)
    assert manifest["version"] == 4 and manifest["base"]["path"] == str(llama / "base")
    start = "--load", llama / "run", "--ckpt-step 2"
    on_ranks(2, train, JOB, "--zero-stage 3", *keeping(tmp_path / "on"), *start)
    torch.testing.assert_close(curve(tmp_path / "on"), curve(llama / "run")[2:], rtol=1e-4, atol=0)
    assert_same(tensors(tmp_path / "on"), tensors(llama / "run"), 1e-4)
    assert open_checkpoint(str(tmp_path / "on")).base == open_checkpoint(str(last)).base
    on_ranks(1, generate, words("--load", last, "--prompt 3 --max-new-tokens 2"))


def test_another_base_is_refused_and_a_moved_one_is_found(on_ranks, tmp_path):
    tuned(on_ranks, tmp_path, "llama")
    before = tensors(tmp_path / "run")
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"need their base model, .*base, and it is not here. Name it with --lora-base"):
        to("hf", tmp_path / "run", tmp_path / "none")
    to("peft", tmp_path / "run", tmp_path / "adapter", "--lora-base", moved)
    assert_same(
        factors_in(tmp_path / "adapter"), {n: t for (kind, n), t in before.items() if kind == "weight" and is_factor(n)}
    )
    weights = load_file(moved / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] += 0.01
    save_file(weights, moved / "model.safetensors")
    for form in ("hf", "peft"):
        with pytest.raises(UserError, match="trained on other weights"):
            to(form, tmp_path / "run", tmp_path / form, "--lora-base", moved)
    with pytest.raises(Exception, match="trained on other weights"):
        on_ranks(1, train, JOB, "--lora-base", moved, *keeping(tmp_path / "run"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora-rank 4", "have --lora-rank 2"),
        ("--lora-alpha 4", "have --lora-alpha 3"),
        ("--finetune --lora-targets q", "have --lora-targets all-linear"),
        ("--lora-rank 0", "was trained with --lora-rank 2"),
        ("--finetune --extend-vocab", "would freeze them untrained"),
    ],
)
def test_flags_that_contradict_the_adapters_are_refused(llama, flags, message):
    with pytest.raises(UserError, match=message):
        find_origin(parse(words(JOB, "--load", llama / "run", flags), 1))


def test_rank_0_merges_the_adapters_and_trains_every_weight(on_ranks, llama, tmp_path):
    start = JOB, "--lora-rank 0 --finetune --load", llama / "run"
    adapted = on_ranks(1, logits, IDS, JOB, "--load", llama / "run")[0]
    torch.testing.assert_close(on_ranks(1, logits, IDS, *start)[0], adapted, atol=3e-5, rtol=0)
    on_ranks(1, train, *start, "--save-interval 4 --save", tmp_path)
    assert open_checkpoint(str(tmp_path)).base is None and not factors_in(tmp_path)
    assert ("exp_avg", "embedding.weight") in tensors(tmp_path)


def test_without_a_base_a_checkpoint_is_whole(on_ranks, tmp_path):
    on_ranks(2, train, GPT, LORA, "--zero-stage 1 --optimizer muon --lora-dropout 0.1", *keeping(tmp_path / "run"))
    early, late = (tensors(tmp_path / "run", step) for step in (2, 4))
    assert {key for key in late if not torch.equal(early[key], late[key])} == {key for key in late if is_factor(key[1])}
    assert ("weight", "embedding.weight") in late
    with pytest.raises(UserError, match="holds its base itself"):
        to("peft", tmp_path / "run", tmp_path / "adapter")


def from_peft(llama, folder, **settings):
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **settings)
    model = peft.get_peft_model(theirs(llama / "base"), config).eval()
    model.save_pretrained(folder)
    return model


def test_peft_s_own_adapter_is_trained_on(on_ranks, llama, tmp_path):
    settings = dict(target_modules=["q_proj", "down_proj"], layers_to_transform=[1], use_rslora=True)
    wanted = from_peft(llama, tmp_path / "theirs", **settings)(IDS).logits
    start = JOB, f"{TP} 2 --pretrained-checkpoint", tmp_path / "theirs"
    torch.testing.assert_close(on_ranks(2, logits, IDS, *start)[0], wanted, atol=3e-5, rtol=0)
    on_ranks(2, train, *start, *keeping(tmp_path / "run"))
    before, after = factors_in(tmp_path / "theirs"), factors_in(to("peft", tmp_path / "run", tmp_path / "back"))
    assert len(after) == 4 and all(0 < (after[name] - before[name]).abs().max() < 0.05 for name in before)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(use_dora=True), "has use_dora"),
        (dict(modules_to_save=["lm_head"]), "has modules_to_save"),
        (dict(rank_pattern={"q_proj": 2}), "has rank_pattern"),
        (dict(target_modules=["q_proj", "lm_head"]), "holds base_model.model.lm_head"),
    ],
)
def test_what_is_not_plain_lora_is_refused(llama, tmp_path, settings, message):
    from_peft(llama, tmp_path, **dict(target_modules=["q_proj"]) | settings)
    with pytest.raises(UserError, match=message):
        open_checkpoint(str(tmp_path))
