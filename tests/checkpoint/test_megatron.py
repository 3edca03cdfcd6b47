"""Megatron's formats: resuming, layouts that the reference files lack, damage, and hostile pickles."""

import os
import pickle
import shutil
from argparse import Namespace
from collections import OrderedDict

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron.checkpoint import open_checkpoint
from megatron.checkpoint.pickles import read_archive, read_pickle
from megatron.config import parse
from megatron.config.flag import option
from megatron.errors import UserError
from megatron.job.origin import find_origin
from megatron.tools.convert_checkpoint import main as convert
from tests.checkpoint.runs import assert_same, flip, loaded, names, rows, tensors, train, words
from tests.shapes import logical_shapes

LONGER = "--train-iters 7 --override-opt_param-scheduler --tensor-model-parallel-size 1"


@pytest.fixture
def resumable(reference, tmp_path):
    """Copies a checkpoint to `tmp_path / "run"`, and gives the flags that saved it, set to resume there."""

    def prepare(model, form="torch_dist"):
        folder = reference / "models" / model
        shutil.copytree(folder / form, tmp_path / "run", copy_function=shutil.copyfile)
        for path in [tmp_path / "run", *(tmp_path / "run").rglob("*")]:
            path.chmod(0o755)
        return (
            *((folder / "save_flags.txt").read_text(), LONGER, "--expert-model-parallel-size 1"),
            *("--data-path", reference / "models/data_text_document", "--data-cache-path", tmp_path / "cache"),
            *("--load", tmp_path / "run", "--save", tmp_path / "run", "--metrics-file", tmp_path / "metrics"),
        )

    return prepare


def engine_state(*flags):
    with loaded(*flags) as engine:
        state = {(kind, s.name): s.tensor.clone() for kind, shards in engine.state().items() for s in shards}
        return state, engine.counters()["steps"]


def test_adam_state_is_what_pytorch_reads(resumable, on_ranks, tmp_path):
    ((state, steps),) = on_ranks(1, engine_state, *resumable("llama"))
    assert steps == 5
    for kind in ("exp_avg", "exp_avg_sq"):
        key = f"optimizer.state.{kind}.decoder.layers.self_attention.linear_qkv.weight"
        theirs = {key: torch.empty(2, 128, 64)}
        dcp.load(theirs, checkpoint_id=tmp_path / "run/iter_0000005", no_dist=True)
        q, k, v = theirs[key][1].view(4, 32, 64).split([16, 8, 8], dim=1)
        for name, wanted in {"q": q, "k": k, "v": v}.items():
            assert wanted.any() and torch.equal(state[kind, f"layers.1.attention.{name}.weight"], wanted.flatten(0, 1))


def test_flattened_master_weights_round_to_the_stored_ones(resumable, on_ranks, tmp_path):
    ((state, steps),) = on_ranks(1, engine_state, *resumable("llama-2025-bf16"))
    stored = {name: tensor for (kind, name), tensor in tensors(tmp_path / "run").items() if kind == "weight"}
    assert steps == 5 and len(stored) == 21
    for name, rounded in stored.items():
        assert torch.equal(state["weight", name].bfloat16(), rounded)
        assert not torch.equal(state["weight", name], rounded.float())
        assert (state["exp_avg_sq", name] >= 0).all() and state["exp_avg", name].any()


def test_a_run_goes_on_in_megatrons_folder_and_leaves_its_checkpoint(resumable, tmp_path):
    train(*resumable("gpt"), "--save-retain-interval 10")
    assert [(row["iteration"], row["consumed_samples"]) for row in rows(tmp_path / "metrics")] == [(6, 24), (7, 28)]
    assert names(tmp_path / "run") == ["iter_0000005", "iter_0000007", "latest_checkpointed_iteration.txt"]
    progress = open_checkpoint(str(tmp_path / "run")).progress
    assert (progress["iteration"], progress["schedule_samples"]) == (7, 28)


def test_a_converted_checkpoint_resumes_as_the_original(resumable, tmp_path):
    flags = resumable("llama-2025-bf16")
    convert(words("--load", tmp_path / "run", "--save", tmp_path / "ours", "--to native"))
    train(*flags)
    train(*flags, "--load", tmp_path / "ours", "--save", tmp_path / "ours")
    assert_same(tensors(tmp_path / "ours", 7), tensors(tmp_path / "run", 7))


@pytest.mark.parametrize(("model", "form"), [("moe", "torch_dist"), ("gpt", "torch_tp2"), ("gpt-2023", "torch_tp2")])
def test_nameless_optimizer_state_stops_a_resume(resumable, tmp_path, model, form):
    flags = resumable(model, form)
    with pytest.raises(UserError, match=r"--dist-ckpt-optim-fully-reshardable, or pass --no-load-optim"):
        train(*flags)
    train(*flags, "--no-load-optim")
    assert [row["iteration"] for row in rows(tmp_path / "metrics")] == [6, 7]
    assert open_checkpoint(str(tmp_path / "run")).progress["schedule_samples"] == 8


@pytest.mark.parametrize(
    ("change", "cause"),
    [("--seed 9", "--seed is 1 in"), ("--split 80,20,0", "--split"), ("--train-iters 900", "3,600 samples")],
)
def test_another_sample_order_stops_a_resume(resumable, tmp_path, change, cause):
    flags = (*resumable("gpt"), change, "--exit-interval 6")
    with pytest.raises(UserError, match=f"sample order.*{cause}.*--allow-data-change"):
        train(*flags)
    train(*flags, "--allow-data-change")
    assert len(rows(tmp_path / "metrics")) == 1


@pytest.mark.parametrize(
    ("form", "file"),
    [("torch_dist", "__1_0.distcp"), ("torch_dist", ".metadata"), ("torch_tp2", "mp_rank_01/model_optim_rng.pt")],
)
@pytest.mark.parametrize("harm", ["missing", "cut"])
def test_a_missing_or_short_file_is_named(resumable, tmp_path, form, file, harm):
    flags, path = resumable("gpt", form), tmp_path / "run/iter_0000005" / file
    path.unlink() if harm == "missing" else os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(UserError, match=file):
        train(*flags, "--no-load-optim")


@pytest.mark.parametrize(("form", "pattern"), [("torch_dist", "*.distcp"), ("torch_tp2", "*/*.pt")])
def test_a_flipped_bit_in_a_weight_is_found(resumable, tmp_path, form, pattern):
    flags = resumable("gpt", form)
    row = tensors(tmp_path / "run")["weight", "embedding.weight"][200].numpy().tobytes()
    (path,) = [path for path in (tmp_path / "run/iter_0000005").glob(pattern) if row in path.read_bytes()]
    flip(path, path.read_bytes().index(row))
    with pytest.raises(UserError, match=f"{path.name} is damaged: the checksum"):
        train(*flags, "--no-load-optim")


ARGS = dict(
    num_layers=4, hidden_size=8, num_attention_heads=4, seq_length=8, max_position_embeddings=8, ffn_hidden_size=6,
    padded_vocab_size=10, group_query_attention=True, num_query_groups=2, swiglu=True, add_bias_linear=False,
    normalization="RMSNorm", position_embedding_type="rope", num_experts=4, moe_layer_freq=2, qk_layernorm=True,
    moe_shared_expert_intermediate_size=4, optimizer="adam", consumed_train_samples=12,
)  # fmt: skip


def common(**more):
    return {"args": Namespace(**ARGS | more), "iteration": 3, "checkpoint_version": 3.0}


def random_weights(folder):
    """Logical tensors of the model of ARGS."""
    (folder / "mp_rank_00").mkdir(parents=True)
    torch.save({**common(), "model": {}}, folder / "mp_rank_00/model_optim_rng.pt")
    source = open_checkpoint(str(folder))
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator)
        for name, shape in logical_shapes(source.model, source.moe).items()
    }


def megatron_layer(weights, layer, t, tp, experts, expert_name):
    """One layer as Megatron's tensor-parallel rank `t` holds it, under Transformer Engine's names."""

    def get(name):
        return weights[f"layers.{layer}.{name}.weight"]

    def mlp(ours):
        first = torch.cat([get(f"{ours}.{half}").chunk(tp)[t] for half in ("gate", "up")])
        return {1: first, 2: get(f"{ours}.down").chunk(tp, dim=1)[t]}.items()

    qkv = torch.cat([get(f"attention.{x}").view(2, -1, 8) for x in "qkv"], dim=1).flatten(0, 1)
    held = {
        "self_attention.linear_qkv.layer_norm_weight": get("attention_norm"),
        "self_attention.linear_qkv.weight": qkv.chunk(tp)[t],
        "self_attention.q_layernorm.weight": get("attention.q_norm"),
        "self_attention.k_layernorm.weight": get("attention.k_norm"),
        "self_attention.linear_proj.weight": get("attention.out").chunk(tp, dim=1)[t],
    }
    if layer % 2:
        held["mlp.linear_fc1.layer_norm_weight"] = get("mlp_norm")
        return held | {f"mlp.linear_fc{n}.weight": matrix for n, matrix in mlp("mlp")}
    held |= {"pre_mlp_layernorm.weight": get("mlp_norm"), "mlp.router.weight": get("moe.router")}
    held |= {f"mlp.shared_experts.linear_fc{n}.weight": matrix for n, matrix in mlp("moe.shared")}
    for e, expert in enumerate(experts):
        held |= {expert_name.format(e=e, n=n): matrix for n, matrix in mlp(f"moe.experts.{expert}")}
    return held


@pytest.mark.parametrize(
    ("tp", "chunks", "ep", "expert_name"),
    [
        (2, [[[0], [2]], [[1], [3]]], 2, "mlp.experts.local_experts.{e}.linear_fc{n}.weight"),
        (1, [[[0]], [[1, 2, 3]]], 1, "mlp.experts.linear_fc{n}.weight{e}"),
        (2, [[[0, 1, 2, 3]]], 4, "mlp.experts.linear_fc{n}.weight{e}"),
    ],
)
def test_legacy_stages_chunks_and_experts_are_renumbered(tmp_path, tp, chunks, ep, expert_name):
    weights, pp = random_weights(tmp_path / "shapes"), len(chunks)
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "expert_model_parallel_size": ep}
    for t, p, e in torch.cartesian_prod(torch.arange(tp), torch.arange(pp), torch.arange(ep)).tolist():
        content = common(**sizes)
        for c, layers in enumerate(chunks[p]):
            model = OrderedDict({"decoder.layers.0.mlp.linear_fc2._extra_state": torch.zeros(3, dtype=torch.uint8)})
            for i, layer in enumerate(layers):
                held = megatron_layer(weights, layer, t, tp, range(4 * e // ep, 4 * (e + 1) // ep), expert_name)
                model |= {f"decoder.layers.{i}.{name}": tensor for name, tensor in held.items()}
            if 0 in layers:
                model["embedding.word_embeddings.weight"] = weights["embedding.weight"].chunk(tp)[t]
            if 3 in layers:
                model["decoder.final_layernorm.weight"] = weights["final_norm.weight"]
                model["output_layer.weight"] = weights["embedding.weight"].chunk(tp)[t]
            content["model" if len(chunks[p]) == 1 else f"model{c}"] = model
        rank = (
            tmp_path / "run" / (f"mp_rank_{t:02d}" + (f"_{p:03d}" if pp > 1 else "") + (f"_{e:03d}" if ep > 1 else ""))
        )
        rank.mkdir(parents=True)
        torch.save(content, rank / "model_optim_rng.pt")
    assert_same(tensors(tmp_path / "run"), {("weight", name): tensor for name, tensor in weights.items()})


def unstacked(weights):
    """Returns the weights by their names in a torch_dist checkpoint whose layers differ."""
    theirs = {"embedding.word_embeddings.weight": weights["embedding.weight"]}
    theirs["decoder.final_layernorm.weight"] = weights["final_norm.weight"]
    for layer in range(4):
        held = megatron_layer(weights, layer, 0, 1, range(4), "{n}/{e}")
        for n in (1, 2) if layer % 2 == 0 else ():
            held[f"mlp.experts.experts.linear_fc{n}.weight"] = torch.stack([held.pop(f"{n}/{e}") for e in range(4)])
        theirs |= {f"decoder.layers.{layer}.{name}": tensor for name, tensor in held.items()}
    return theirs


def test_fully_reshardable_state_of_unstacked_layers(tmp_path):
    weights = random_weights(tmp_path / "shapes")
    theirs = unstacked(weights)
    kinds = {"param": ("master", 2), "exp_avg": ("exp_avg", 4), "exp_avg_sq": ("exp_avg_sq", 8)}
    state = {
        f"chained_{int('experts.experts' in name)}.optimizer.state.{kind}.{name}": tensor * factor
        for kind, (_, factor) in kinds.items()
        for name, tensor in theirs.items()
    }
    dcp.save(theirs | state, checkpoint_id=tmp_path / "run", no_dist=True)
    scaler = {"scale": torch.tensor([512.0]), "growth_tracker": 7, "hysteresis_tracker": 1}
    optimizer = {0: {"optimizer": {"param_groups": [{"step": 2}]}, "grad_scaler": scaler}}
    torch.save({**common(), "optimizer": optimizer}, tmp_path / "run/common.pt")
    wanted = {
        (kind, name): t * factor for kind, factor in [("weight", 1), *kinds.values()] for name, t in weights.items()
    }
    assert_same(tensors(tmp_path / "run"), wanted)
    counters = open_checkpoint(str(tmp_path / "run")).counters
    assert counters == {"steps": 2, "loss_scale": {"scale": 512.0, "good_steps": 7, "tolerance": 1}}


def opened_with(folder, **args):
    (folder / "mp_rank_00").mkdir(exist_ok=True)
    torch.save({**common(**args), "model": {}}, folder / "mp_rank_00/model_optim_rng.pt")
    return open_checkpoint(str(folder))


@pytest.mark.parametrize(
    "args",
    [
        {"qk_l2_norm": True},
        {"spec": ["my.layers", "spec"]},
        {"moe_router_load_balancing_type": "sinkhorn"},
        {"moe_router_load_balancing_type": ["aux_loss", "sinkhorn"]},
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(tmp_path, args):
    with pytest.raises(UserError, match=f"trained with {option(*args)}"):
        opened_with(tmp_path, **args)


def test_megatron_core_never_read_openai_gelu(tmp_path):
    assert opened_with(tmp_path, swiglu=False, openai_gelu=True).model.activation == "gelu_erf"


def test_a_list_of_balancing_losses_is_read_or_must_be_replaced(tmp_path):
    kinds = {"moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss"]}
    moe = opened_with(tmp_path, **kinds, moe_aux_loss_coeff=[0.0, 0.01]).moe
    assert (moe.moe_router_load_balancing_type, moe.moe_aux_loss_coeff) == ("seq_aux_loss", 0.01)
    opened_with(tmp_path, **kinds, moe_aux_loss_coeff=[0.02, 0.01])
    job = words("--use-checkpoint-args --micro-batch-size 1 --train-iters 9 --lr 1 --load", tmp_path)
    with pytest.raises(UserError, match=r"aux_loss at 0.02 and seq_aux_loss at 0.01.*--moe-aux-loss-coeff"):
        find_origin(parse(job))
    assert find_origin(parse([*job, "--moe-aux-loss-coeff", "0.03"])).config.moe.moe_aux_loss_coeff == 0.03
    assert find_origin(parse([*job, "--skip-train"])).source.moe.num_experts == 4


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_in_a_file_is_run(tmp_path):
    payload = {"args": MakesFolder(tmp_path / "made"), "number": 3}
    torch.save(payload, tmp_path / "archive")
    (tmp_path / "plain").write_bytes(pickle.dumps(payload))
    assert read_archive(tmp_path / "archive")["number"] == read_pickle(tmp_path / "plain")["number"] == 3
    assert not (tmp_path / "made").exists()
    pickle.loads((tmp_path / "plain").read_bytes())
    assert (tmp_path / "made").exists(), "an ordinary unpickler does run it"
