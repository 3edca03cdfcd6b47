"""The oracle's recurrent sublayers, one token at a time. They share no code with the trainer's."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.config.model import ModelConfig

Shapes = dict[str, tuple[int, ...]]
Weights = Mapping[str, Tensor]  # a sublayer's own, by their names within it


class Mixer(NamedTuple):
    name: str
    shapes: Callable[[ModelConfig], Shapes]
    compute: Callable[[ModelConfig, Weights, Tensor], Tensor]  # of one document, [tokens, hidden]


def _convolved(weights: Weights, stem: str, x: Tensor) -> Tensor:
    weight = weights[f"conv_{stem}.weight"]
    padded = F.pad(x.T, (weight.shape[2] - 1, 0))
    return F.conv1d(padded, weight, weights.get(f"conv_{stem}.bias"), groups=len(weight)).T


def _heads(weights: Weights, stem: str, x: Tensor, count: int, readers: int = 1) -> Tensor:
    convolved = F.silu(_convolved(weights, stem, x @ weights[f"{stem}.weight"].T))
    return convolved.unflatten(1, (count, -1)).repeat_interleave(readers, 1)


def _delta_net_shapes(model: ModelConfig) -> Shapes:
    heads, hidden = model.linear_num_value_heads, model.hidden_size
    keys, values = model.linear_num_key_heads * model.linear_key_head_dim, heads * model.linear_value_head_dim
    rows = {"q": keys, "k": keys, "v": values, "z": values, "b": heads, "a": heads}
    return {
        **{f"{stem}.weight": (rows[stem], hidden) for stem in rows},
        **{f"conv_{stem}.weight": (rows[stem], 1, model.linear_conv_kernel_dim) for stem in "qkv"},
        **dict.fromkeys(("a_log.weight", "dt_bias.weight"), (heads,)),
        "norm.weight": (model.linear_value_head_dim,),
        "out.weight": (hidden, values),
    }


def _delta_net(model: ModelConfig, weights: Weights, x: Tensor) -> Tensor:
    heads, key_heads = model.linear_num_value_heads, model.linear_num_key_heads
    q, k = (_heads(weights, stem, x, key_heads, heads // key_heads) for stem in "qk")
    q, k = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    v = _heads(weights, "v", x, heads)
    beta = (x @ weights["b.weight"].T).sigmoid() * (2 if model.linear_allow_neg_eigval else 1)
    g = -weights["a_log.weight"].exp() * F.softplus(x @ weights["a.weight"].T + weights["dt_bias.weight"])
    state, outputs = x.new_zeros(heads, k.shape[2], v.shape[2]), []
    for t in range(len(x)):
        state = g[t, :, None, None].exp() * state
        error = v[t] - torch.einsum("hkv,hk->hv", state, k[t])
        state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
        outputs.append(torch.einsum("hkv,hk->hv", state, q[t]) / k.shape[2] ** 0.5)
    o, epsilon = torch.stack(outputs), model.gated_norm_epsilon or model.norm_epsilon
    o = weights["norm.weight"] * o / (o.square().mean(2, keepdim=True) + epsilon).sqrt()
    return (o.flatten(1) * F.silu(x @ weights["z.weight"].T)) @ weights["out.weight"].T


def _mamba_shapes(model: ModelConfig) -> Shapes:
    heads, hidden = model.mamba_heads, model.hidden_size
    inner, states = heads * model.mamba_head_dim, model.mamba_num_groups * model.mamba_state_dim
    rows = {"z": inner, "x": inner, "b": states, "c": states, "dt": heads}
    return {
        **{f"{stem}.weight": (rows[stem], hidden) for stem in rows},
        **{f"conv_{stem}.weight": (rows[stem], 1, model.mamba_conv_kernel_dim) for stem in "xbc"},
        **{f"conv_{stem}.bias": (rows[stem],) for stem in "xbc"},
        **dict.fromkeys(("a_log.weight", "dt_bias.weight", "skip.weight"), (heads,)),
        "norm.weight": (inner,),
        "out.weight": (hidden, inner),
    }


def _mamba(model: ModelConfig, weights: Weights, x: Tensor) -> Tensor:
    heads, groups = model.mamba_heads, model.mamba_num_groups
    u, (b, c) = _heads(weights, "x", x, heads), (_heads(weights, stem, x, groups, heads // groups) for stem in "bc")
    step = F.softplus(x @ weights["dt.weight"].T + weights["dt_bias.weight"])
    state, outputs = x.new_zeros(heads, u.shape[2], b.shape[2]), []
    for t in range(len(x)):
        state = (-weights["a_log.weight"].exp() * step[t]).exp()[:, None, None] * state
        state = state + torch.einsum("h,hp,hn->hpn", step[t], u[t], b[t])
        outputs.append(torch.einsum("hpn,hn->hp", state, c[t]) + weights["skip.weight"][:, None] * u[t])
    y = (torch.stack(outputs).flatten(1) * F.silu(x @ weights["z.weight"].T)).unflatten(1, (groups, -1))
    y = y / (y.square().mean(2, keepdim=True) + (model.gated_norm_epsilon or 1e-5)).sqrt()
    return (weights["norm.weight"] * y.flatten(1)) @ weights["out.weight"].T


def _short_conv_shapes(model: ModelConfig) -> Shapes:
    hidden = model.hidden_size
    matrices: Shapes = {f"{stem}.weight": (hidden, hidden) for stem in ("b", "c", "x", "out")}
    return matrices | {"conv_x.weight": (hidden, 1, model.short_conv_kernel_dim)}


def _short_conv(model: ModelConfig, weights: Weights, x: Tensor) -> Tensor:
    b, c, u = (x @ weights[f"{stem}.weight"].T for stem in "bcx")
    return (c * _convolved(weights, "x", b * u)) @ weights["out.weight"].T


# By their symbols in a pattern.
MIXERS = {
    "G": Mixer("delta_net", _delta_net_shapes, _delta_net),
    "M": Mixer("mamba", _mamba_shapes, _mamba),
    "C": Mixer("short_conv", _short_conv_shapes, _short_conv),
}
