"""The simulator's FlashAttention with documents, against PyTorch's attention on the CPU."""

import torch
import torch.nn.functional as F

# The second and the last two documents are empty, and the fourth has keys only. The last rows belong to none.
QUERIES, KEYS = [0, 3, 3, 7, 7, 7, 7], [0, 5, 5, 9, 11, 11, 11]


def inputs():
    generator = torch.Generator().manual_seed(0)
    shapes = (8, 4, 16), (12, 2, 16), (12, 2, 16), (8, 4, 16)
    return [torch.randn(shape, generator=generator).half() for shape in shapes]


def on_gpu(used_keys):
    *leaves, grad = (x.cuda().requires_grad_() for x in inputs())
    bounds = (torch.tensor(each, dtype=torch.int32).cuda() for each in (QUERIES, KEYS))
    used = used_keys and torch.tensor(used_keys, dtype=torch.int32).cuda()
    out = torch.ops.aten._flash_attention_forward(*leaves, *bounds, 8, 12, 0.0, True, False, seqused_k=used)[0]
    return [x.detach().float().cpu() for x in (out, *(() if used_keys else torch.autograd.grad(out, leaves, grad)))]


def on_cpu(*documents):
    q, k, v, grad = (x.float().requires_grad_() for x in inputs())
    outs = []
    for queries, keys in documents:
        parts = (x.transpose(0, 1) for x in (q[queries], k[keys], v[keys]))
        visible = torch.ones(len(q[queries]), len(k[keys]), dtype=torch.bool).tril(len(k[keys]) - len(q[queries]))
        outs.append(F.scaled_dot_product_attention(*parts, visible, enable_gqa=True).transpose(0, 1))
    out = torch.cat(outs)
    return out.detach(), *torch.autograd.grad(out, (q, k, v), grad[:7])


def test_empty_documents_change_nothing_and_rows_of_no_document_are_not_written(gpus):
    (found,) = gpus.run(1, on_gpu, None)
    expected = on_cpu((slice(0, 3), slice(0, 5)), (slice(3, 7), slice(5, 9)))
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours[:-1], theirs[: len(ours) - 1], rtol=0, atol=5e-3)
        assert ours[-1].isnan().all()


def test_seqused_k_shortens_a_documents_keys(gpus):
    ((out,),) = gpus.run(1, on_gpu, [4, 0, 4, 0, 0, 0])
    expected = on_cpu((slice(0, 3), slice(0, 4)), (slice(3, 7), slice(5, 9)))[0]
    torch.testing.assert_close(out[:7], expected, rtol=0, atol=5e-3)
