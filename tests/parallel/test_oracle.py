"""The oracle and the trainer against a third model: Llama as `transformers` writes it."""

import pytest
import torch
import torch.nn.functional as F

from megatron.parallel.shards import Shard
from megatron.tools.selfcheck.compare import (
    LLAMA,
    Case,
    Outcome,
    errors,
    random_batches,
    random_weights,
    run_engine,
    run_oracle,
)
from megatron.tools.selfcheck.oracle import shapes
from megatron.tools.selfcheck.oracle.routing import Routing, route
from tests.parallel.exact import SPLITS, TP, heads
from tests.shapes import logical_shapes

RENAMED = {
    "embedding": "model.embed_tokens",
    "layers": "model.layers",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "out": "o_proj",
    "final_norm": "model.norm",
    "output": "lm_head",
    **{name: f"{name}_proj" for name in ("q", "k", "v", "gate", "up", "down")},
}


def run_transformers(case):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = case.config
    model = config.model
    llama = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=model.vocab_size,
            hidden_size=model.hidden_size,
            intermediate_size=model.mlp_width,
            num_hidden_layers=model.num_layers,
            num_attention_heads=model.num_attention_heads,
            num_key_value_heads=model.kv_heads,
            head_dim=model.head_width,
            rms_norm_eps=model.norm_epsilon,
        )
    ).double()
    weights = random_weights(config)
    theirs = {name: ".".join(RENAMED.get(word, word) for word in name.split(".")) for name in weights}
    llama.load_state_dict({theirs[name]: value for name, value in weights.items()})
    (batch,) = random_batches(config, 1)
    loss = F.cross_entropy(llama(batch.tokens).logits.flatten(0, 1), batch.labels.flatten())
    loss.backward()
    gradients = [Shard(n, w.shape, (0,) * w.dim(), llama.get_parameter(theirs[n]).grad) for n, w in weights.items()]
    return Outcome({"loss": loss.item()}, {"gradient": gradients})


def test_llama_matches_transformers(pool):
    case = Case(2, f"{TP} 2 {LLAMA} {heads(6, 3)} {SPLITS['seq2']}", micro_batches=1)
    expected = run_transformers(case)
    for outcome in [run_oracle(case), *pool.run(run_engine, case)]:
        found = errors(outcome, expected)
        assert len(found) > 10
        assert max(found.values()) < 1e-5  # its norms and its RoPE compute in fp32


@pytest.mark.parametrize("flags", ["--qk-layernorm --num-experts 3 --moe-layer-freq 2", f"{LLAMA} --add-qkv-bias"])
def test_the_model_lists_the_tensors_that_the_oracle_has(flags):
    config = Case(1, flags).config
    assert logical_shapes(config.model, config.moe) == shapes(config.model, config.moe)


@pytest.mark.parametrize("spoil", [torch.nan, torch.inf, 1e-6])
def test_one_wrong_entry_is_found_and_named(spoil):
    expected, spoilt = run_oracle(Case(1)), run_oracle(Case(1))
    shard = spoilt.shards["gradient"][5]
    shard.tensor.view(-1)[3] += spoil
    assert [name for name, error in errors(spoilt, expected).items() if error > 1e-9] == [f"gradient of {shard.name}"]


@pytest.mark.parametrize("groups", ["", "--moe-router-num-groups 3 --moe-router-group-topk 1"])
def test_the_balancing_loss_is_that_of_transformers_whatever_the_padding_and_the_groups(groups):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    config = Case(1, f"--num-experts 6 --moe-aux-loss-coeff 0.1 --eod-mask-loss {groups}").config
    (batch,) = random_batches(config, 1)
    logits = torch.randn(*batch.tokens.shape, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    route(config.moe, "layers.0.moe", logits, None, batch, routing := Routing())
    ((found, tokens),) = routing.terms["load_balancing_loss"]
    theirs = load_balancing_loss_func((logits.flatten(0, 1),), 6, 2, (~batch.padding).long())
    assert tokens < batch.tokens.numel() and found.item() == pytest.approx(theirs.item() / 2, rel=1e-6)  # by top-k
