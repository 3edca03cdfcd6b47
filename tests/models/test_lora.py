"""PEFT's LoRA on a parallel model, against the same adapters on the untouched model."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import domino
from tests.models.compare import (
    assert_close,
    assert_gradient_predicts_the_loss,
    assert_trains_alike,
    both,
    grid,
    shard_layers,
)
from tests.models.tiny import EVEN, build, checkpointed, padded_loss, tokens, with_lora
from tests.parallel.events import Recorder

slow = pytest.mark.slow


def adapted(builder, dim, first, group=None, **options):
    """The adapters are added `first`, or after `parallelize`. Ranks other than a group's first draw other ones."""
    if first:
        return both(lambda: with_lora(builder(), **options), dim, group=group, seed=dist.get_rank() % 2)
    whole, model = both(builder, dim, group=group, seed=dist.get_rank() % 2)
    torch.manual_seed(0)
    whole = with_lora(whole, **options)
    torch.manual_seed(dist.get_rank() % 2)
    return whole, with_lora(model, **options)


def train(builder, dim, first, wrap, options):
    mesh = grid()
    whole, model = adapted(builder, dim, first, mesh["tp"], **options)
    if wrap == "fsdp":
        shard_layers(model, mesh)
    elif wrap == "ddp":
        model = DistributedDataParallel(model, device_mesh=mesh["dp"])
    assert_trains_alike(whole, model, padded_loss, steps=2, mesh=mesh)


@pytest.mark.parametrize(
    ("builder", "dim", "first", "wrap", "options"),
    [
        (build, "batch", True, None, {}),
        (checkpointed, "seq", False, None, {}),
        pytest.param(build, "seq", True, None, {"modules_to_save": ["lm_head", "norm"]}, marks=slow),
        pytest.param(build, "seq", True, None, {"target_modules": ["embed_tokens", "v_proj"]}, marks=slow),
        pytest.param(build, "batch", False, None, {"target_modules": ["lm_head", "o_proj"], "bias": "all"}, marks=slow),
        pytest.param(partial(build, "phi3"), "batch", False, None, {"use_rslora": True}, marks=slow),
        pytest.param(build, "seq", True, "fsdp", {}, marks=slow),
        pytest.param(checkpointed, "batch", False, "fsdp", {}, marks=slow),
        pytest.param(build, "batch", False, "ddp", {}, marks=slow),
    ],
)
def test_adapters_train_as_they_do_unsharded(on_ranks, builder, dim, first, wrap, options):
    on_ranks(train, builder, dim, first, wrap, options, world=4 if wrap else 2)


def launches(family):
    def of(change):
        group = domino.Group(dist.group.WORLD)
        model = change(domino.parallelize(build(family, **EVEN), group))
        model.get_input_embeddings().weight.requires_grad_()
        padded_loss(model)
        with Recorder(group.link, experts=None) as recorder:
            padded_loss(model).backward()
        return [(flight.launch.kind, flight.launch.bytes) for flight in recorder.flights]

    plain, ours = of(lambda model: model), of(with_lora)
    assert ours[:-1] == plain[:-1]
    return ours[-1]


def test_adapters_add_no_collective_and_only_their_whole_factors_are_summed(on_ranks):
    assert on_ranks(launches, "llama")[0] == ("all_reduce", 2 * 7 * 3 * 48 * 8)


def dropout():
    _, model = adapted(checkpointed, "seq", False, lora_dropout=0.3)
    model.train().requires_grad_()
    assert_gradient_predicts_the_loss(model, padded_loss)
    attention, masks = model.get_decoder().layers[0].self_attn, {"k_proj": [], "o_proj": []}
    for name, seen in masks.items():
        note = partial(lambda seen, module, args, output: seen.append((output == 0).flatten()[:64].tolist()), seen)
        attention.get_submodule(name).lora_dropout.default.register_forward_hook(note)
    with torch.no_grad():
        model(tokens())
    return masks


@slow
def test_dropout_has_one_mask_on_an_input_that_all_ranks_hold(on_ranks):
    first, second = on_ranks(dropout)
    assert first["k_proj"] == second["k_proj"] and any(first["k_proj"][0])
    assert first["o_proj"] != second["o_proj"]


def save(folder):
    from peft import LoraConfig, PeftModel

    whole, model = adapted(build, "batch", False)
    wanted, plain = whole(tokens()).logits, both(build)
    model.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    with model.disable_adapter():
        assert_close(model(tokens()).logits, plain[0](tokens()).logits)
    for base in plain:
        assert_close(PeftModel.from_pretrained(base, folder)(tokens()).logits, wanted)
    greedy = {"input_ids": tokens(), "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(**greedy), whole.generate(**greedy))
    for each in (whole, model):
        torch.manual_seed(1)
        each.add_adapter("second", LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False))
        each.set_adapter("second")
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    assert_close(model(tokens()).logits, whole(tokens()).logits)
    assert_close(model.merge_and_unload()(tokens()).logits, whole(tokens()).logits)


def test_an_adapter_saves_loads_and_merges_as_pefts_do(on_ranks, tmp_path):
    on_ranks(save, tmp_path)


def refuse():
    from peft import IA3Config, PromptTuningConfig, get_peft_model

    def parallel(model):
        return domino.parallelize(model, dist.group.WORLD)

    prompts = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    calls = {
        "use_dora": lambda: parallel(with_lora(build(), use_dora=True)),
        "with use_dora": lambda: with_lora(parallel(build()), use_dora=True),
        "'pissa' may read": lambda: with_lora(parallel(build()), init_lora_weights="pissa"),
        "lora_bias": lambda: with_lora(parallel(build()), lora_bias=True),
        "adapter from peft.tuners.ia3": lambda: get_peft_model(parallel(build()), IA3Config()),
        "embedding must be added before": lambda: with_lora(parallel(build()), target_modules=["embed_tokens"]),
        "modules_to_save": lambda: with_lora(parallel(build()), modules_to_save=["lm_head"]),
        "has prompts": lambda: parallel(get_peft_model(build(), prompts)),
        "adapter_names": lambda: with_lora(parallel(build())).eval()(tokens(), adapter_names=["default"] * 3),
    }
    for words, call in calls.items():
        with pytest.raises(ValueError, match=words):
            call()


def test_other_adapters_are_refused(on_ranks):
    on_ranks(refuse)
