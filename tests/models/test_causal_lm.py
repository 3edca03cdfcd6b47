"""`parallelize` on transformers' models, against the same models untouched."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist

import domino
from tests.models.compare import (
    assert_close,
    assert_gradient_predicts_the_loss,
    assert_same_gradients,
    assert_trains_alike,
    both,
    full,
)
from tests.models.tiny import (
    FAMILIES,
    LENGTH,
    MIXED,
    ROWS,
    SIZES,
    build,
    checkpointed,
    packed,
    padded,
    padded_loss,
    tokens,
)
from tests.parallel.events import Recorder

slow = pytest.mark.slow
DIMS = ["batch", "seq"]


def train_family(family, dim, count=2):
    assert_trains_alike(*both(partial(build, family), dim, count), padded_loss)


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in ("llama", "gemma3_text") else slow) for name in FAMILIES]
)
def test_a_family_trains_as_it_does_unsharded(on_ranks, family, dim):
    on_ranks(train_family, family, dim)


@slow
@pytest.mark.parametrize(("world", "dim", "count"), [(3, "seq", 4), (3, "batch", 5), (1, "seq", 2), (2, "none", 2)])
def test_other_counts_of_ranks_and_slices(on_ranks, world, dim, count):
    on_ranks(train_family, "gemma3_text", dim, count, world=world)


def overlap(dim):
    group = domino.Group(dist.group.WORLD)
    _, model = both(partial(build, num_key_value_heads=2), dim, group=group)
    padded_loss(model)
    with Recorder(group.link, experts=None) as recorder:
        padded_loss(model).backward()
    assert not recorder.open
    sums = [flight for flight in recorder.flights if flight.launch.kind == "all_reduce"][:-1]
    for backward in (False, True):
        flights = [flight for flight in sums if flight.launch.backward == backward]
        assert [flight.launch.slice for flight in flights] == ([1, 0] if backward else [0, 1]) * 5
        # The first slice's embedding has only the other's embedding beside it.
        hidden = [bool(flight.under) for flight in (flights[::-1] if backward else flights)]
        assert hidden == [False] + [True] * 9
    # Beside those, only agreement, two numbers a token and the uncut parameters' gradients travel: no logits.
    others = [flight.launch.bytes for flight in recorder.flights if flight.launch.kind != "all_reduce"]
    assert sum(others) == 2 * 4 * 8 + 2 * ROWS * LENGTH * 2 * 8


@pytest.mark.parametrize("dim", DIMS)
def test_each_layers_sum_overlaps_a_matmul_in_both_passes(on_ranks, dim):
    on_ranks(overlap, dim)


def frozen():
    model = build()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in ("embed", "layers.0", "k_proj", "model.norm")))
    return model


def whole_vocabulary():
    model = build(tie_word_embeddings=True)
    model.__class__ = type("LlamaForCausalLM", (type(model),), {"_tp_plan": None, "__module__": model.__module__})
    return model


def own_loss(model, number):
    output = model(tokens(number), output_hidden_states=True)
    decay = full(model.model.norm.weight.square().sum() + model.lm_head.weight.square().sum())
    return output.logits.logsumexp(-1).square().mean() + output.hidden_states[1].square().mean() + 0.01 * decay


def two_calls(model, number):
    shifted = model(input_ids=tokens(number), labels=tokens(), shift_labels=tokens(9), return_dict=False)[0]
    return padded_loss(model, number) - 0.3 * shifted


def hooked_loss(model, number):
    """A term on whole activations, beside a hook that changes a part of one in place and a hook that returns one."""
    kept, layer = [], model.model.layers[0]
    with torch.no_grad():
        padded_loss(model)  # the first call runs the model several times
    with (
        layer.mlp.register_forward_hook(lambda module, args, output: kept.append(output.square().sum())),
        layer.mlp.up_proj.register_forward_hook(lambda module, args, output: output.mul_(2) is None or None),
        layer.mlp.down_proj.register_forward_pre_hook(lambda module, args: args[0].tanh()),
    ):
        return model(input_ids=tokens(number), labels=tokens(number)).loss + 0.01 * sum(kept)


def through_the_backbone(model, number):
    hidden = model.model(input_ids=tokens(number)).last_hidden_state
    return (hidden @ full(model.lm_head.weight).t()).logsumexp(-1).mean()


def unsliced_beside_sliced(model, number):
    return model(tokens(number), logits_to_keep=2).logits.square().mean() + padded_loss(model, number)


USES = {
    "hooks": (build, hooked_loss),
    "backbone": (checkpointed, through_the_backbone),
    "unsliced": (checkpointed, unsliced_beside_sliced),
    "packed": (partial(build, "gemma3_text"), lambda model, number: model(**packed(number)).loss),
    "checkpointed": (checkpointed, padded_loss),
    "frozen": (frozen, padded_loss),
    "whole vocabulary": (whole_vocabulary, padded_loss),
    "own loss": (build, own_loss),
    "two calls": (build, two_calls),
}


def train_use(use, dim):
    assert_trains_alike(*both(USES[use][0], dim), USES[use][1], steps=1)


@pytest.mark.parametrize("dim", [pytest.param("batch", marks=slow), "seq"])
@pytest.mark.parametrize("use", USES)
def test_a_use_trains_as_it_does_unsharded(on_ranks, use, dim):
    on_ranks(train_use, use, dim)


def evaluate(dim):
    whole, model = both(build, dim)
    batch = padded(2)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            ours, theirs = model.eval()(**batch), whole.eval()(**batch)
        real = batch["attention_mask"].bool()
        assert_close(ours.loss, theirs.loss)
        assert_close(ours.logits[real], theirs.logits[real])
    assert_close(model(tokens()[:1, :1]).logits, whole(tokens()[:1, :1]).logits)
    embeds = torch.randn(ROWS, LENGTH, 48, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    embeds.requires_grad_()
    grads = [torch.autograd.grad(each(inputs_embeds=embeds, labels=tokens()).loss, embeds) for each in (model, whole)]
    assert_close(grads[0][0], grads[1][0])
    weights = [each.model.layers[0].self_attn.k_proj.weight for each in (model, whole)]
    grads = [torch.autograd.grad(padded_loss(each), weight) for each, weight in zip((model, whole), weights)]
    assert_close(full(grads[0][0]), grads[1][0])
    assert all(parameter.grad is None for parameter in model.parameters())
    for each, weight in zip((model, whole), weights):
        weight.register_hook(lambda grad: 2 * grad)
        each.lm_head.weight.register_post_accumulate_grad_hook(lambda x: x.grad.neg_() is None or None)
        padded_loss(each).backward()
    assert_same_gradients(model, whole)


@pytest.mark.parametrize("dim", ["batch", pytest.param("seq", marks=slow)])
def test_evaluation_autograd_grad_and_hooks_on_parameters(on_ranks, dim):
    on_ranks(evaluate, dim)


def soft_capped():
    whole, model = both(
        lambda: build("gemma2", attn_logit_softcapping=1.0, final_logit_softcapping=2.0, **MIXED).float()
    )
    for each in (model, whole):
        padded_loss(each).backward()
    assert_same_gradients(model, whole)


@slow
def test_batch_slices_keep_the_models_own_attention(on_ranks):
    on_ranks(soft_capped)


def autocast(dim):
    whole, model = both(lambda: checkpointed().float(), dim)
    kinds = set()
    padded_loss(model)  # the first call checks the model in fp32
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: kinds.add(output.dtype))
    for each in (model, whole):
        with torch.autocast("cpu", torch.bfloat16):
            loss = padded_loss(each)
        loss.backward()
    assert kinds == {torch.bfloat16}
    assert_same_gradients(model, whole, tolerance=0.1)  # bf16 keeps 8 bits


@pytest.mark.parametrize("dim", [pytest.param("batch", marks=slow), "seq"])
def test_autocast(on_ranks, dim):
    on_ranks(autocast, dim)


def dropout(dim):
    rates = {"attention_dropout": 0.2, "residual_dropout": 0.2, "embedding_dropout": 0.2}
    _, model = both(partial(build, "starcoder2", **rates), dim)
    model.gradient_checkpointing_enable()
    assert_gradient_predicts_the_loss(model, padded_loss)


@slow
@pytest.mark.parametrize("dim", DIMS)
def test_dropout_agrees_between_ranks_and_under_checkpointing(on_ranks, dim):
    on_ranks(dropout, dim)


def abandon():
    _, model = both(checkpointed, "seq")
    inputs = []
    model.model.layers[1].register_forward_pre_hook(lambda module, args: inputs.append(weakref.ref(args[0])))
    padded_loss(model)
    gc.collect()
    assert inputs and all(each() is None for each in inputs)


@slow
def test_a_forward_without_a_backward_is_freed(on_ranks):
    on_ranks(abandon)


def refuse_calls():
    whole, model = both(build, "seq")
    ids, hole = tokens(), torch.ones(ROWS, LENGTH).index_fill(1, torch.tensor(4), 0)

    def loss_on_a_part():
        kept = []
        with model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *given: kept.append(given[-1].sum())):
            model(ids)
        torch.autograd.grad(sum(kept), model.model.embed_tokens.weight)

    calls = {
        "different inputs": lambda: model(tokens(dist.get_rank())),
        "does not take output_attentions": lambda: model(ids, output_attentions=True),
        "with cu_seq_lens_q, pass position_ids": lambda: model(**packed(), cu_seq_lens_q=torch.tensor([0, 9, 45])),
        "hook on model.layers.0.mlp.act_fn kept": loss_on_a_part,
        "in the middle of a row": lambda: model(ids, hole),
        "attention_mask must be": lambda: model(ids, torch.ones(ROWS, 1, LENGTH, LENGTH)),
        "labels count the padding": lambda: model(**padded(2) | {"labels": ids}),
        "pass no attention_mask": lambda: model(**packed(), attention_mask=torch.ones_like(ids)),
        "input_ids holds 67": lambda: model(torch.full_like(ids, 67)),
        "labels holds -1": lambda: model(ids, labels=torch.full_like(ids, -1)),
        "embed_tokens is cut": lambda: model.model.embed_tokens(ids),
        "second derivatives": lambda: torch.autograd.grad(padded_loss(model), model.lm_head.weight, create_graph=True),
        "already": lambda: domino.parallelize(model, dist.group.WORLD),
    }
    for words, call in calls.items():
        with pytest.raises(ValueError, match=words):
            call()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(ValueError, match="use_reentrant=False"):
        padded_loss(model)
    model.gradient_checkpointing_disable()
    assert_trains_alike(whole, model, padded_loss, steps=1)

    padded_loss(model).backward()
    torch.optim.SGD(model.parameters(), lr=0.1 + dist.get_rank()).step()
    with pytest.raises(ValueError, match="drifted apart"):
        padded_loss(model)


def test_a_call_that_would_be_wrong_is_refused_and_does_no_harm(on_ranks):
    on_ranks(refuse_calls)


def generate(dim):
    whole, model = both(build, dim)
    batch = {name: x[[0, 2]] for name, x in padded(1).items() if name != "labels"}
    ours, theirs = (each.eval().generate(**batch, max_new_tokens=4, do_sample=False) for each in (model, whole))
    assert torch.equal(ours, theirs)
    sampled = [model.generate(**batch, max_new_tokens=4, do_sample=True).tolist() for _ in range(2)]
    assert_trains_alike(whole.train(), model.train(), padded_loss, steps=1)
    return sampled


@pytest.mark.parametrize("dim", [pytest.param("batch", marks=slow), "seq"])
def test_generate_gives_the_unsharded_tokens_and_all_ranks_sample_alike(on_ranks, dim):
    first, second = on_ranks(generate, dim)
    assert first == second and first[0] != first[1]


def multimodal(family):
    from transformers import AutoConfig, AutoModelForImageTextToText

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    text, own = {"gemma3": (MIXED, {"mm_tokens_per_image": 4}), "llava": ({"model_type": "llama"}, {})}[family]
    config = AutoConfig.for_model(family, text_config=SIZES | text, vision_config=vision, image_token_index=66, **own)
    model = AutoModelForImageTextToText.from_config(config).double()
    for parameter in model.model.multi_modal_projector.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return model


def text_or_images(model, number):
    ids, images = tokens(number) % 66, {}
    if number % 2:
        ids[:, 2:6] = 66
        pixels = torch.randn(ROWS, 3, 8, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(number))
        images = {"pixel_values": pixels}
    if model.config.model_type == "gemma3" and images:
        images["token_type_ids"] = (ids == 66).long()
    return model(input_ids=ids, labels=ids, **images).loss


def train_multimodal(family, dim):
    whole, model = both(partial(multimodal, family), dim)
    assert model.get_decoder().layers[0].mlp.up_proj.weight.to_local().shape[0] < SIZES["intermediate_size"]
    assert_trains_alike(whole, model, text_or_images, steps=2)


@slow
@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("family", ["gemma3", "llava"])
def test_the_text_model_inside_a_multimodal_one_is_cut(on_ranks, family, dim):
    on_ranks(train_multimodal, family, dim)


GATHERED = {"*.o_proj": "rowwise_split_input", "*_proj": "colwise_gather_output"}
FUSED_GATE = {"*.gate_up_proj": "colwise", "*.down_proj": "rowwise"} | GATHERED


def refuse_model(family, changes, dim, words):
    with pytest.raises(ValueError, match=words):
        padded_loss(domino.parallelize(build(family, **changes), dist.group.WORLD, dim))


@slow
@pytest.mark.parametrize(
    ("family", "changes", "dim", "words"),
    [
        ("llama", {"num_key_value_heads": 1}, "batch", "1 key-value heads, too few for 2 ranks"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "seq", "dynamic RoPE"),
        ("llama", {"base_model_tp_plan": {"layers.*.mlp": "other"}}, "batch", "layers.0.mlp as 'other'"),
        ("llama", {"is_causal": False}, "seq", "not causal"),
        ("gemma2", {"attn_logit_softcapping": 5.0, "attn_implementation": "eager"}, "seq", "softcap"),
        (
            "llama",
            {"base_model_tp_plan": {"*.up_proj": "colwise", "*.down_proj": "rowwise_split_input"} | GATHERED},
            "batch",
            "fails once it is cut",
        ),
        ("phi3", {"intermediate_size": 40, "base_model_tp_plan": FUSED_GATE}, "batch", "computes something else"),
        ("llama", {"attn_implementation": "eager"}, "seq", "eager attention"),
        ("mixtral", {}, "batch", "does not cut model.layers.0.mlp"),
        ("gpt2", {}, "batch", "no base_model_tp_plan"),
    ],
)
def test_a_model_that_cannot_be_cut_exactly_is_refused(on_ranks, family, changes, dim, words):
    on_ranks(refuse_model, family, changes, dim, words)
