"""`convert_checkpoint.py --to megatron`, against what real Megatron wrote and what Megatron Core loads."""

import os
import resource
import subprocess
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron.checkpoint import Source, open_checkpoint
from megatron.checkpoint.compare import model_differences
from megatron.checkpoint.megatron_lm.export import check_exportable, loading_flags
from megatron.config import parse
from megatron.config.foreign import foreign_flags
from megatron.errors import UserError
from megatron.tools.convert_checkpoint import main as convert
from tests.checkpoint.runs import GPT, LLAMA_STYLE, assert_same, keeping, logits, names, tensors, train, words
from tests.trainer.jobs import free_port

PEERS = Path(__file__).parents[2] / ".venv-peers/bin/python"
NORM_NAMES = ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight")
GQA = f"{LLAMA_STYLE} --num-query-groups 2 --rotary-base 500 --norm-epsilon 1e-3"
MODELS = {
    "gpt": "",
    "gqa": f"{GQA} --qk-layernorm --add-qkv-bias --kv-channels 8",
    "moe": f"{GQA} --num-experts 4",
    "biased": "--num-experts 2 --squared-relu --no-moe-router-bias",
    "mixed": f"{GQA} --num-experts 4 --moe-layer-freq [0,1] --moe-shared-expert-intermediate-size 12 "
    "--moe-ffn-hidden-size 16 --moe-router-score-function sigmoid --moe-router-enable-expert-bias "
    "--moe-router-bias-update-rate 0.05",
    "patterns": f"{GQA} --window-size 3,0 --window-attn-skip-freq 2 --no-rope-freq [1,0] --attention-output-gate",
    "yarn": f"{GQA} --kv-channels 8 --position-embedding-type yarn --rotary-scaling-factor 4 --yarn-beta-fast 8 "
    "--yarn-original-max-position-embeddings 64 --no-yarn-correction-range-round-to-int --mscale 0.7 "
    "--mscale-all-dim 0.4 --softmax-type off-by-one",
    "gpt-oss": "--position-embedding-type rope --quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 0.9 "
    "--softmax-type learnable --num-experts 4 --ffn-hidden-size 12",
    "groups": f"{GQA} --num-experts 8 --moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-topk 3 "
    "--moe-shared-expert-intermediate-size 12 --moe-shared-expert-gate --mtp-num-layers 2",
    "latent": f"{GQA} --num-query-groups 6 --multi-latent-attention --qk-layernorm --q-lora-rank 10 --kv-lora-rank 8 "
    "--qk-head-dim 4 --qk-pos-emb-head-dim 8 --v-head-dim 6 --rotary-scaling-factor 4 --mscale-all-dim 0.5 "
    "--num-experts 2 --moe-layer-freq [0,1] --mtp-num-layers 1",
}


def exported(folder, model, *more):
    """Trains for four iterations at a rate that moves every norm and bias well away from its initial value."""
    train(GPT, model, *keeping(folder / "run", 4), "--init-method-std 0.2 --lr 0.05")
    convert(words("--load", folder / "run", "--save", folder / "export", "--to megatron", *more))
    return folder / "export"


def weights(folder):
    return {key: tensor for key, tensor in tensors(folder).items() if key[0] == "weight"}


def read_by_pytorch(folder):
    """The model's tensors, and the keys of its other entries."""
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    entries = {key: entry for key, entry in entries.items() if key.startswith(("embedding", "decoder", "output"))}
    found = {key: torch.empty(e.size, dtype=e.properties.dtype) for key, e in entries.items() if hasattr(e, "size")}
    dcp.load(found, checkpoint_id=folder, no_dist=True)
    return found, entries.keys() - found.keys()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("model", ["gpt", "llama", "moe"])
def test_what_megatron_wrote_comes_back_key_for_key(reference, tmp_path, model):
    original = reference / "models" / model / "torch_dist"
    convert(words("--load", original, "--save", tmp_path / "export", "--to megatron"))
    theirs, their_states = read_by_pytorch(original / "iter_0000005")
    ours, our_states = read_by_pytorch(tmp_path / "export/iter_0000005")
    if model == "moe":  # Transformer Engine's name for it
        assert torch.equal(*(ours.get(f"decoder.layers.{key}") for key in NORM_NAMES))
        del ours[f"decoder.layers.{NORM_NAMES[0]}"]
    assert_same(ours, theirs)
    assert their_states and their_states <= our_states


@pytest.mark.parametrize(
    "model",
    [
        MODELS["mixed"],
        "--openai-gelu --no-bias-gelu-fusion --window-size 3,0",
        MODELS["latent"],
        *(pytest.param(MODELS[name], marks=pytest.mark.slow) for name in ("patterns", "yarn", "gpt-oss", "groups")),
    ],
)
def test_the_model_its_flags_and_its_position_survive(tmp_path, model):
    export = exported(tmp_path, model)
    assert_same(tensors(export), weights(tmp_path / "run"))
    before, after = (open_checkpoint(str(folder)) for folder in (tmp_path / "run", export))
    assert not any(model_differences(after, before.model, before.moe))
    assert after.tokenizer == before.tokenizer

    with torch.serialization.safe_globals([Namespace]):
        common = torch.load(export / "iter_0000004/common.pt", weights_only=True)
    assert (common["iteration"], common["args"].consumed_train_samples) == (4, 48)

    flags = (export / "megatron_flags.txt").read_text().split()
    assert {word for word in flags if word.startswith("--")} <= foreign_flags().keys()
    if "--no-moe-router-bias" in model:  # Megatron's router has one all the same, which the export fills with zeros
        flags.append("--no-moe-router-bias")
    config = parse([*flags, *words("--micro-batch-size 1 --train-iters 1 --lr 1")])
    assert not any(model_differences(before, config.model, config.moe))
    assert config.model.vocab_size == before.model.vocab_size and not config.model.openai_gelu

    train(GPT, model, "--load", export, "--save", export, "--save-interval 5 --no-load-optim --train-iters 5")
    assert open_checkpoint(str(export)).progress["consumed_train_samples"] == 60


def test_a_dtype_leaves_the_bias_that_picks_experts_alone(tmp_path):
    got = tensors(exported(tmp_path, MODELS["mixed"], "--dtype bf16"))
    wanted = weights(tmp_path / "run")
    assert_same(got, {key: t if key[1].endswith("expert_bias") else t.bfloat16() for key, t in wanted.items()})


@pytest.mark.parametrize(
    "model",
    [
        "--norm-placement both",
        "--apply-residual-connection-post-layernorm",
        "--openai-gelu --disable-bias-linear",
    ],
)
def test_what_megatron_would_compute_differently_is_refused(tmp_path, model):
    with pytest.raises(UserError, match=f"trained with {model.split()[0]}.* Megatron Core does not compute"):
        exported(tmp_path, model)
    assert names(tmp_path) == ["run", "run.jsonl"]


def described(flags):
    config = parse(words(GPT, "--padded-vocab-size 56 --heed-rope-flags", flags))
    return Source(path=Path("run"), format="native", flags=asdict(config.model) | asdict(config.moe), index=dict)


@pytest.mark.parametrize(
    ("model", "flag"),
    [
        ("--geglu", "--geglu"),
        ("--num-experts 2", "--num-experts and the tanh GELU"),
        ("--swiglu --glu-linear-offset 1", "--glu-linear-offset"),
        ("--swiglu --activation-func-clamp-value 1", "--activation-func-clamp-value"),
        (f"{GQA} --logits-multiplier 2", "--logits-multiplier"),
        (f"{GQA} --qk-layernorm --qk-layernorm-scope projection", "--qk-layernorm-scope"),
        (f"{GQA} --num-experts 2 --moe-router-bias", "--moe-router-bias"),
        (f"{MODELS['patterns']} --window-rotary-base 50", "--window-rotary-base"),
        (f"{MODELS['yarn']} --rotary-percent 0.5", "--rotary-percent"),
        (f"{MODELS['yarn']} --rope-attention-factor 1.5", "--rope-attention-factor"),
        (f"{MODELS['groups']} --moe-router-group-score-topk 2", "--moe-router-group-score-topk"),
        (f"{MODELS['latent']} --latent-norm-epsilon 1e-6", "--latent-norm-epsilon"),
        (f"{MODELS['latent']} --yarn-beta-fast 8", "--yarn-beta-fast"),
        (
            "--position-embedding-type longrope --longrope-short-factor 1 2 --longrope-long-factor 1 3",
            "--longrope",
        ),
    ],
)
def test_a_newer_feature_that_megatron_lacks_is_named(model, flag):
    with pytest.raises(UserError, match=f"trained with {flag}.* Megatron Core does not compute"):
        check_exportable(described(model))


@pytest.mark.parametrize(
    ("model", "written", "absent"),
    [
        ("--squared-relu", "--no-bias-gelu-fusion", "--openai-gelu"),
        (f"{GQA} --num-layers 3 --no-rope-freq 2", "--no-rope-freq [0,1,0]", "--window-size"),
        (f"{MODELS['groups']} --moe-router-group-score-topk 1", "--moe-router-group-topk 2", "score-topk"),
        (MODELS["latent"].replace("--q-lora-rank 10", ""), "--transformer-impl local", "--q-lora-rank"),
        (MODELS["latent"], "--q-lora-rank 10", "--transformer-impl"),
    ],
)
def test_flags_are_spelt_as_megatron_needs_them(model, written, absent):
    check_exportable(source := described(model))
    text = " ".join(loading_flags(source, source.tokenizer))
    assert written in text and absent not in text


def test_xargs_gives_megatron_a_path_with_spaces_and_quotes_as_one_word(tmp_path):
    train(GPT, *keeping(tmp_path / "run", 4))
    convert(words("--load", tmp_path / "run", "--save", tmp_path / "hf", "--to hf"))
    target = tmp_path / "my --models/it's"
    convert(words("--load", tmp_path / "hf", "--save", target, "--to megatron"))
    with (target / "megatron_flags.txt").open() as flags:
        given = subprocess.check_output(["xargs", "printf", "%s\n"], stdin=flags, text=True).splitlines()
    assert given[given.index("--tokenizer-model") + 1] == str(target / "release/tokenizer")


def convert_with_small_files(*parts):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    try:
        convert(words(*parts))
    except UserError as error:
        return str(error)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.slow
def test_a_full_disk_is_one_message_and_leaves_nothing(tmp_path, on_ranks):
    train(GPT, *keeping(tmp_path / "run", 4), "--ffn-hidden-size 1000")
    flags = "--load", tmp_path / "run", "--save", tmp_path / "export", "--to megatron"
    assert on_ranks(1, convert_with_small_files, *flags) == [f"Cannot write --save {tmp_path}/export: File too large."]
    assert names(tmp_path) == ["run", "run.jsonl"]


@pytest.mark.slow
@pytest.mark.skipif(not PEERS.exists(), reason="needs the environment that benchmarks/peers/install.sh makes")
@pytest.mark.parametrize(("tp", "ep"), [(1, 1), (2, 1), (1, 2)])
def test_megatron_core_loads_it_and_gives_our_logits(tmp_path, on_ranks, tp, ep):
    tokens = torch.randint(50, (2, 12), generator=torch.Generator().manual_seed(0))
    torch.save(tokens, tmp_path / "tokens.pt")
    exports = {name: exported(tmp_path / name, model) for name, model in MODELS.items()}
    launcher = (
        f"-m torch.distributed.run --nproc-per-node {tp * ep} --master-addr 127.0.0.1 --master-port {free_port()}"
    )
    script = Path(__file__).with_name("megatron_peer.py")
    command = words(PEERS, launcher, script, tmp_path / "tokens.pt", tp, ep, *exports.values())
    # Without a compiler, Megatron's fused functions run their Python bodies.
    environment = os.environ | {"PYTHONPATH": "", "TORCHDYNAMO_DISABLE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    for name in MODELS:
        (ours,) = on_ranks(1, logits, tokens, GPT, MODELS[name], "--finetune --load", tmp_path / name / "run")
        assert ours.std() > 0.5
        for rank in range(tp * ep):
            theirs, position = torch.load(tmp_path / name / f"export-{tp}-{ep}-{rank}.pt")
            print(f"{name}, rank {rank}: logits differ by at most {(theirs - ours).abs().max():.1e}")
            torch.testing.assert_close(theirs, ours, atol=1e-5, rtol=0)
            assert position == (4, 48)
        # What Megatron Core then saves. It cannot cut experts with biases, and such files in `torch` are refused.
        uncut = tp > 1 and "--num-experts" in MODELS[name] and "--disable-bias-linear" not in MODELS[name]
        for form in ("torch_dist", "torch")[: 2 - uncut]:
            assert_same(tensors(tmp_path / name / f"export-{form}"), weights(tmp_path / name / "run"))


def test_a_checkpoint_whose_checksums_are_not_read_is_refused_under_verify_integrity(tmp_path):
    with pytest.raises(UserError, match="--verify-integrity cannot verify"):
        train(GPT, "--pretrained-checkpoint", exported(tmp_path, ""), "--verify-integrity")
