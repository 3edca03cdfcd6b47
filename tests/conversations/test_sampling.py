"""Sampling with the key-value cache gives what the whole sequence gives."""

from types import SimpleNamespace

import pytest
import torch

from megatron.tools import generate
from megatron.tools.selfcheck.compare import FAMILIES, Case, build_engine
from tests.parallel.exact import TP, Pool

LONGROPE = """--position-embedding-type longrope --rotary-scaling-factor 4 --rotary-percent 0.5
    --longrope-short-factor 1.1 1.3 --longrope-long-factor 2 5 --original-max-position-embeddings 6"""
MODELS = {"learned positions": "", "experts": "--num-experts 4", "LongRoPE": LONGROPE, **FAMILIES}


@pytest.fixture(scope="module")
def pool():
    with Pool() as pool:
        yield pool


def compare(case, mesh):
    engine, computed = build_engine(case, mesh), []

    def checked(tokens, cache, done):
        logits = engine.logits(tokens, cache, done)
        torch.testing.assert_close(logits[:, -1], engine.logits(tokens)[:, -1], rtol=1e-9, atol=1e-12)
        computed.append(logits.shape[1])
        return logits

    watched = SimpleNamespace(config=engine.config, mesh=mesh, logits=checked)
    flags = generate.GenerateFlags(load="", max_new_tokens=12)
    assert len(list(generate.sample(watched, SimpleNamespace(size=67), [1, 2, 3], set(), flags))) == 12
    assert computed == [3, 1, 1, 1, 7 if "longrope" in case.flags else 1, *[1] * 6, 13]  # then the window slides


@pytest.mark.parametrize(("world", "model"), [*((1, name) for name in MODELS), (2, "Gemma 3")])
def test_a_new_token_costs_one_position(pool, world, model):
    pool.run(compare, Case(world, f"{MODELS[model]} {TP} {world} --input-split-dim none"))
