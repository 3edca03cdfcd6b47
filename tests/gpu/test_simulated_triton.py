"""The simulator runs a kernel's programs together, and each still takes its own path."""

import torch
import triton
import triton.language as tl


@triton.jit
def _collatz(STARTS, STEPS, TOTAL):
    n, steps = tl.load(STARTS + tl.program_id(0)), 0
    if n == 0:
        return
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    tl.store(STEPS + tl.program_id(0), steps)
    tl.atomic_add(TOTAL, 1)


def collatz(starts):
    steps, total = torch.full((len(starts),), -1, device="cuda"), torch.zeros(1, dtype=torch.int32, device="cuda")
    _collatz[(len(starts),)](torch.tensor(starts).cuda(), steps, total)
    return steps.tolist(), total.item()


def test_programs_part_at_branches_and_loops(gpus):
    starts = [6, 0, 1, 3, 8] * 60  # more than run at once
    assert gpus.run(1, collatz, starts) == [([8, -1, 0, 7, 3] * 60, 240)]


@triton.jit
def _blocks(X, OUT, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    at = index[:, None] * SIZE + index[None, :]
    x = tl.load(X + tl.program_id(0) * SIZE * SIZE + at)
    out = tl.dot(x, tl.trans(x)) + tl.cumsum(x, 0) + tl.argmax(x, 1)[:, None] + tl.min(x, 0)[None, :] + tl.sum(x)
    tl.store(OUT + tl.program_id(0) * SIZE * SIZE + at, out)


def blocks(x):
    out = torch.empty_like(x, device="cuda")
    _blocks[(len(x),)](x.cuda(), out, x.shape[1])
    return out.cpu()


def test_operations_on_blocks_stay_within_their_program(gpus):
    x = torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(0))
    expected = x @ x.mT + x.cumsum(1) + x.argmax(2, keepdim=True) + x.amin(1, True) + x.sum((1, 2), True)
    torch.testing.assert_close(gpus.run(1, blocks, x)[0], expected, rtol=0, atol=1e-4)
