"""The simulator's random numbers follow PyTorch's generators, inside a graph as outside."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def attention_with_dropout(backend):
    def work(x):
        x = x.detach().requires_grad_()
        with sdpa_kernel(backend):
            out = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5, is_causal=True)
        return torch.cat([out.detach(), *torch.autograd.grad(out, x, out.detach())])

    return work


WORK = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "rand": lambda x: torch.rand(x.shape, device="cuda"),
    "normal_": lambda x: torch.empty_like(x).normal_(),
    "flash": attention_with_dropout(SDPBackend.FLASH_ATTENTION),
    "efficient": attention_with_dropout(SDPBackend.EFFICIENT_ATTENTION),
}


def inputs():
    return torch.randn(2, 2, 8, 16, generator=torch.Generator().manual_seed(0)).half().cuda()


def eager_and_replayed(name):
    """Each seed gets two calls of two draws each, so the offset moves within a graph and between replays."""
    x, graph = inputs(), torch.cuda.CUDAGraph()

    def twice():
        return torch.stack([WORK[name](x), WORK[name](x)])

    def draws(call):
        found = []
        for seed in (1, 2**63 + 1):
            torch.cuda.manual_seed(seed)
            found += [*call().cpu(), *call().cpu()]
        return torch.stack(found)

    def replay():
        graph.replay()
        return out

    eager = draws(twice)
    with torch.cuda.graph(graph):
        out = twice()
    torch.cuda.synchronize()  # the start of a capture fills the seed too, on its own stream
    return eager, draws(replay)


@pytest.mark.parametrize("name", WORK)
def test_a_replay_draws_what_an_eager_call_draws(gpus, name):
    ((eager, replayed),) = gpus.run(1, eager_and_replayed, name)
    assert torch.equal(replayed, eager) and eager.isfinite().all()
    assert len(eager.unique(dim=0)) == len(eager) == 8


def with_own_states(name):
    x, graph = inputs(), torch.cuda.CUDAGraph()
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    usual, states = generator.graphsafe_get_state(), [generator.clone_state() for _ in range(2)]
    eager = []
    for seed in (5, 6):
        generator.manual_seed(seed)
        eager.append(WORK[name](x).cpu())
    for state in states:
        graph.register_generator_state(state)
    outs = []
    with torch.cuda.graph(graph):
        for state in states:
            generator.graphsafe_set_state(state)
            outs.append(WORK[name](x))
        generator.graphsafe_set_state(usual)
    torch.cuda.synchronize()
    replayed = []
    for seeds in ((5, 6), (6, 6)):
        for state, seed in zip(states, seeds):
            state.manual_seed(seed)
        graph.replay()
        replayed += [out.clone() for out in outs]  # the host does not wait between the replays
    return eager, [out.cpu() for out in replayed]


@pytest.mark.parametrize("name", ["dropout", "flash", "efficient"])
def test_a_replay_reads_each_registered_state(gpus, name):
    (((five, six), replayed),) = gpus.run(1, with_own_states, name)
    torch.testing.assert_close(replayed, [five, six, six, six], rtol=0, atol=0)
    assert not torch.equal(five, six)


def mask_in_both_passes(backend):
    """With equal logits and the identity as values, the output is dropout's mask, and so is the values' gradient."""
    zeros = torch.zeros(1, 1, 64, 64, device="cuda", dtype=torch.float16)
    v = torch.eye(64).half().cuda()[None, None].requires_grad_()
    with sdpa_kernel(getattr(SDPBackend, backend)):
        out = F.scaled_dot_product_attention(zeros, zeros, v, dropout_p=0.25)
    return out.detach().cpu(), torch.autograd.grad(out, v, v.detach())[0].mT.cpu()


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_attentions_backward_repeats_forwards_mask(gpus, backend):
    ((forward, backward),) = gpus.run(1, mask_in_both_passes, backend)
    assert torch.equal(forward, backward)
    assert (forward == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert forward.float().mean().item() == pytest.approx(1 / 64, rel=0.04)
