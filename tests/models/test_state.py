"""Optimizers, loss scaling, checkpoints and loading, on parameters that are DTensors."""

import copy
import io
import pickle
from functools import partial
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch import save as save_by_early_name
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import domino
from domino.models import agreement, saved_parts
from tests.models.compare import assert_close, assert_same_weights, assert_trains_alike, both, grid, shard_layers
from tests.models.tiny import EVEN, build, padded_loss, tokens, with_lora
from tests.trainer.jobs import Processes

slow = pytest.mark.slow
OPTIMIZERS = {
    "fused AdamW": partial(torch.optim.AdamW, fused=True, eps=1e-4),
    "foreach AdamW": partial(torch.optim.AdamW, foreach=True, eps=1e-4),
    "Muon": lambda parameters: torch.optim.Muon([x for x in parameters if x.ndim == 2]),
}


def step(model, optimizer, number):
    padded_loss(model, number).backward()
    optimizer.step()
    model.zero_grad()


def optimize(name):
    mesh = grid()
    whole, model = both(partial(build, "mistral"), group=mesh["tp"], seed=0)
    start = copy.deepcopy(whole.state_dict())
    for each in (shard_layers(model, mesh) if mesh["dp"].size() > 1 else model, whole):
        optimizer = OPTIMIZERS[name](each.parameters())
        for number in range(2):
            step(each, optimizer, number)
    assert_same_weights(model, whole, start, 0.1 if name == "Muon" else 1e-4)  # Muon iterates in bf16


@slow
@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_takes_the_unsharded_steps(on_ranks, name, world):
    on_ranks(optimize, name, world=world)


def refuse_adafactor():
    whole, model = both(build)
    step(whole, torch.optim.Adafactor(whole.parameters()), 0)
    with pytest.raises(ValueError, match="Adafactor cannot update"):
        step(model, torch.optim.Adafactor(model.parameters()), 0)


def test_an_optimizer_that_takes_no_dtensors_is_refused(on_ranks):
    on_ranks(refuse_adafactor)


def scale(fused):
    mesh = grid()
    whole, model = both(lambda: build().float(), group=mesh["tp"], seed=0)
    start = copy.deepcopy(whole.state_dict())
    for each in (shard_layers(model, mesh) if mesh["dp"].size() > 1 else model, whole):
        parameters = sorted(each.parameters(), key=lambda x: x is not each.model.norm.weight)  # an uncut one is first
        optimizer, scaler = torch.optim.AdamW(parameters, eps=1e-3, fused=fused), torch.amp.GradScaler("cpu", 1024)
        for number in range(3):
            scaler.scale(padded_loss(each, number)).backward()
            grad = each.lm_head.weight.grad
            if number == 1 and (each is whole or dist.get_rank() == 1):
                (grad if each is whole else grad.to_local())[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 512
    assert_same_weights(model, whole, start, 1e-2)


@pytest.mark.parametrize(("world", "fused"), [(2, False), pytest.param(4, True, marks=slow)])
def test_an_overflow_on_one_rank_skips_the_step_on_all(on_ranks, world, fused):
    on_ranks(scale, fused, world=world)


def resume(folder, sizes):
    """Saves at TP 2, under FSDP if there are ranks for it, and goes on with each other size of TP."""
    builder = partial(build, **sizes)

    def make(tp):
        whole, model = both(builder, group=grid(tp)["tp"], seed=0)
        model = shard_layers(model, grid(tp)) if tp < dist.get_world_size() else model
        return whole, model, OPTIMIZERS["fused AdamW"](model.parameters())

    whole, model, optimizer = make(2)
    start, reference = copy.deepcopy(whole.state_dict()), OPTIMIZERS["fused AdamW"](whole.parameters())
    step(model, optimizer, 0)
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=folder)
    for number in range(2):
        step(whole, reference, number)
    for tp in (1, 4) if sizes.get("num_key_value_heads") == 4 else (1, 2):
        _, model, optimizer = make(tp)
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        step(model, optimizer, 1)
        assert_same_weights(model, whole, start, 1e-4)


@slow
@pytest.mark.parametrize(
    ("world", "sizes"), [(2, {}), (4, {}), (4, EVEN | {"num_attention_heads": 8, "num_key_value_heads": 4})]
)
def test_a_distributed_checkpoint_resumes_at_another_size(on_ranks, tmp_path, world, sizes):
    on_ranks(resume, tmp_path, sizes, world=world)


def save(folder, names):
    mesh = grid()
    builder = partial(build, intermediate_size=40, tie_word_embeddings=True)
    whole, model = both(builder, group=mesh["tp"], seed=0, **names)
    model = shard_layers(model, mesh) if mesh["dp"].size() > 1 else model
    model.save_pretrained(folder / "gathered")
    state = domino.full_state_dict(model)
    if dist.get_rank() == 0:
        for name in ("last", "best"):
            model.save_pretrained(folder / name, state_dict=state)
    dist.barrier()
    for name in ("gathered", "best"):
        torch.testing.assert_close(type(whole).from_pretrained(folder / name).state_dict(), whole.state_dict())
    other = builder().state_dict()
    model.load_state_dict(other)
    torch.testing.assert_close(domino.full_state_dict(model), other, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("world", "names"),
    [
        (2, {"dim": "seq"}),
        pytest.param(2, {"column": ["*.up_proj", "*.gate_proj"], "row": "*.down_proj"}, marks=slow),
        pytest.param(4, {}, marks=slow),
    ],
)
def test_whole_weights_are_saved_and_loaded(on_ranks, tmp_path, world, names):
    on_ranks(save, tmp_path, names, world=world)


def save_parts(folder):
    whole, model = both(partial(build, **EVEN))
    rank = dist.get_rank()
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    other = domino.parallelize(build(**EVEN), dist.group.WORLD)
    with pytest.raises(ValueError, match="another rank or layout"):
        other.load_state_dict(torch.load(folder / "0.pt"))
    other.load_state_dict(torch.load(folder / f"{rank}.pt"))
    assert_close(padded_loss(other), padded_loss(whole))
    if rank == 0:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="call it on every rank"):
            patch.setattr(agreement, "PATIENCE_S", 0.01)
            model.save_pretrained(folder)
    dist.barrier()
    model.save_pretrained(folder)


def test_one_ranks_part_does_not_pass_for_the_model(on_ranks, tmp_path):
    on_ranks(save_parts, tmp_path)


def stepped_mlp():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
    domino.parallelize(model, dist.group.WORLD, column=["0"], row=["2"])
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    return model, optimizer


def save_optimizer_parts(folder):
    (model, optimizer), rank = stepped_mlp(), dist.get_rank()
    torch.save(optimizer.state_dict(), folder / f"{rank}.pt")
    own, mixed = (torch.optim.AdamW(model.parameters()) for _ in range(2))
    own.load_state_dict(torch.load(folder / f"{rank}.pt"))
    for each in (optimizer, own):
        each.step()
    for parameter in model.parameters():
        assert torch.equal(*(each.state[parameter]["exp_avg"].to_local() for each in (optimizer, own)))
    for each in (mixed, own):  # before its first step, and after it
        each.load_state_dict(torch.load(folder / "0.pt"))
        with pytest.raises(ValueError, match="one rank's part of its state"):
            each.step()


def test_one_ranks_part_does_not_pass_for_the_optimizers_state(on_ranks, tmp_path):
    on_ranks(save_optimizer_parts, tmp_path)


def save_wrongly(folder):
    (model, optimizer), rank = stepped_mlp(), dist.get_rank()
    kept, whole = folder / "kept.pt", domino.full_state_dict(model)
    if rank == 0:
        save_by_early_name(whole, kept)
        (folder / "link.pt").symlink_to(kept)
    dist.barrier()
    halved = SimpleNamespace(weights=[x.half() for x in model.state_dict().values()])
    for state in (model.state_dict(), optimizer.state_dict(), halved):
        with pytest.raises(ValueError, match=r"to .*kept\.pt, where one would overwrite"):
            save_by_early_name(state, folder / "link.pt" if rank else str(kept))
        with pytest.raises(ValueError, match="only this rank's part"):
            pickle.dumps(state)
        for alone in range(2):
            if rank == alone:
                with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="did not come"):
                    patch.setattr(saved_parts, "LONG_PATIENCE_S", 0.01)
                    torch.save(state, kept if alone else folder / "half.pt")
            dist.barrier()
    assert not (folder / "half.pt").exists()
    torch.testing.assert_close(torch.load(kept), whole, rtol=0, atol=0)
    with open(folder / f"{rank}.pt", "wb") as file:
        torch.save(copy.copy(model.state_dict()), file)
    model.load_state_dict(torch.load(folder / f"{rank}.pt"))
    torch.save(model.state_dict(), io.BytesIO())
    assert ForkingPickler.dumps(copy.copy(model[0].weight.detach().to("meta")))


def test_a_save_that_would_lose_parts_is_refused_before_a_file_is_touched(on_ranks, tmp_path):
    on_ranks(save_wrongly, tmp_path)


def save_and_end(folder, savers):
    dist.init_process_group("gloo")
    (model, _), rank = stepped_mlp(), dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    if savers == [0]:
        agreement.PATIENCE_S = 0.1
    if rank in savers:
        torch.save(model.state_dict(), folder / f"{rank}.pt")


@pytest.mark.parametrize(("savers", "statuses", "files"), [([0], [1, 0], 0), ([1], [0, 1], 0), ([0, 1], [0, 0], 2)])
def test_a_save_as_a_programs_last_act_is_whole_or_fails(tmp_path, savers, statuses, files):
    with Processes(tmp_path, 2, save_and_end, tmp_path, savers) as ranks:
        assert ranks.wait() == statuses, ranks.output
    assert ("did not come" in ranks.output) == any(statuses)
    assert len(list(tmp_path.glob("*.pt"))) == files


def from_meta(folder, family, lora):
    from transformers import AutoConfig, AutoModelForCausalLM

    mesh = grid()
    torch.manual_seed(0)
    whole = build(family)
    whole.save_pretrained(folder, max_shard_size="100KB")
    dist.barrier()
    whole = type(whole).from_pretrained(folder).train()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    model = domino.parallelize(model, mesh["tp"], "seq")
    if lora:
        whole, model = with_lora(whole), with_lora(model, init_lora_weights=True)
    model = shard_layers(model, mesh) if mesh["dp"].size() > 1 else model
    with pytest.raises(ValueError, match=r"cannot load .*model.safetensors"):
        domino.load_pretrained(model, folder.parent)
    domino.load_pretrained(model, folder)
    if lora:
        adapters = {name: x for name, x in domino.full_state_dict(model).items() if "lora_" in name}
        for name, x in adapters.items():
            assert not x.any() if "lora_B" in name else 0.9 < x.abs().max() * x.shape[1] ** 0.5 <= 1
        whole.load_state_dict(adapters, strict=False)
    assert_close(model(tokens()).logits, whole(tokens()).logits)
    assert_trains_alike(whole, model, padded_loss, steps=2, mesh=mesh)


@pytest.mark.parametrize(
    ("world", "family", "lora"),
    [
        (2, "gemma3_text", False),
        pytest.param(2, "gpt_neox", False, marks=slow),
        pytest.param(4, "llama", False, marks=slow),
        pytest.param(4, "qwen3", True, marks=slow),
    ],
)
def test_a_model_is_cut_on_the_meta_device_and_then_loaded(on_ranks, tmp_path, world, family, lora):
    on_ranks(from_meta, tmp_path / "model", family, lora, world=world)
