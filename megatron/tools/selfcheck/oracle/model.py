"""The oracle's forward pass, from tokens to logits."""

import math
from collections.abc import Iterator
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.batch import Batch
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig
from megatron.tools.selfcheck.oracle.recurrent import MIXERS, Mixer
from megatron.tools.selfcheck.oracle.rope import rotate, yarn_magnitude
from megatron.tools.selfcheck.oracle.routing import Routing, route
from megatron.tools.selfcheck.oracle.tensors import placement_of, site_of, symbols_of


class Model:
    """`weights` are copied, and their type and device are the computation's."""

    def __init__(self, model: ModelConfig, moe: MoEConfig, weights: dict[str, Tensor]) -> None:
        self.model, self.moe = model, moe
        self.weights = {name: value.clone() for name, value in weights.items()}
        self.routing = Routing()

    def logits(self, batch: Batch) -> Tensor:
        return self._output(self._trunk(batch))

    def _trunk(self, batch: Batch) -> Tensor:
        model = self.model
        x = self.weights["embedding.weight"][batch.tokens] * model.embedding_multiplier
        if model.position_embedding_type == "learned_absolute":
            x = x + self.weights["positions.weight"][batch.position_ids]
        for index in range(model.num_layers):
            x = self._layer(f"layers.{index}", index, x, batch)
        return self._norm("final_norm", x)

    def _output(self, x: Tensor) -> Tensor:
        return self._linear("embedding" if self.model.tied else "output", x) * self.model.logits_multiplier

    def _layer(self, layer: str, index: int, x: Tensor, batch: Batch) -> Tensor:
        model, symbols = self.model, symbols_of(self.model, self.moe, int(layer.removeprefix("layers.")))
        placement = placement_of(model, symbols)
        for symbol, site in zip(symbols, map(site_of, symbols)):
            normed = x if placement == "post" else self._norm(f"{layer}.{site}_norm", x)
            if symbol in MIXERS:
                branch = self._recurrent(MIXERS[symbol], layer, normed, batch)
            elif site == "attention":
                branch = self._attention(f"{layer}.attention", index, normed, batch)
            elif symbol == "E":
                branch = self._experts(f"{layer}.moe", normed, batch)
            else:
                branch = self._mlp(f"{layer}.mlp", normed)
            if placement != "pre":
                branch = self._norm(f"{layer}.{site}_post_norm", branch)
            x = (normed if model.apply_residual_connection_post_layernorm else x) + model.residual_multiplier * branch
        return x

    def _recurrent(self, mixer: Mixer, layer: str, x: Tensor, batch: Batch) -> Tensor:
        """Takes each document alone."""
        prefix = f"{layer}.{mixer.name}."
        weights = {name.removeprefix(prefix): value for name, value in self.weights.items() if name.startswith(prefix)}
        starts = torch.zeros_like(batch.tokens) if batch.first_keys is None else batch.first_keys
        lengths = [len([*tokens]) for row in starts.tolist() for _, tokens in groupby(row)]
        return torch.cat([mixer.compute(self.model, weights, each) for each in x.flatten(0, 1).split(lengths)]).view_as(
            x
        )

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, name: str, x: Tensor, epsilon: float | None = None) -> Tensor:
        if self.model.normalization == "LayerNorm":
            x = x - x.mean(-1, keepdim=True)
        gain = self.weights[f"{name}.weight"] + (1 if self.model.apply_layernorm_1p else 0)
        x = gain * x / (x.square().mean(-1, keepdim=True) + (epsilon or self.model.norm_epsilon)).sqrt()
        return x + self.weights.get(f"{name}.bias", 0)

    def _visible(self, batch: Batch, windowed: bool) -> Tensor:
        """[batch, 1, query, key], true where the query may attend."""
        key = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
        query = key[:, None]
        visible = (key <= query)[None]
        if windowed and self.model.window is not None:
            visible = visible & (key >= query - self.model.window)
        if batch.first_keys is not None:
            visible = visible & (key >= batch.first_keys.to(key.device)[..., None])
        return visible[:, None]

    def _attention(self, name: str, index: int, x: Tensor, batch: Batch) -> Tensor:
        model, full, bare = self.model, self.model.window_attn_skip_freq, self.model.no_rope_freq
        windowed = full[index % len(full)] == 1 if isinstance(full, tuple) else full is None or (index + 1) % full != 0
        windowed = windowed and model.window is not None
        if model.multi_latent_attention:
            q, k, v = self._latent_heads(name, x, windowed, batch)
            scale = yarn_magnitude(model, model.mscale_all_dim) ** 2 / math.sqrt(q.shape[-1])
        else:
            q, k, v = self._heads(name, x)
            scale = 1 / math.sqrt(model.head_width)
            skips = (
                bare[index % len(bare)] == 1
                if isinstance(bare, tuple)
                else bare is not None and (index + 1) % bare == 0
            )
            if model.position_embedding_type in ("rope", "yarn", "longrope") and not skips:
                q, k = rotate(model, q, windowed, batch), rotate(model, k, windowed, batch)
        if model.query_scale_beta:
            at = torch.arange(x.shape[1], device=x.device) - (0 if batch.first_keys is None else batch.first_keys)
            steps = (batch.position_ids if batch.own_positions else at) // model.query_scale_interval
            q = q * (1 + model.query_scale_beta * (1 + steps).to(q.dtype).log())[..., None, None]
        k, v = (part.repeat_interleave(q.shape[2] // part.shape[2], dim=2) for part in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (model.attention_multiplier or scale)
        scores = scores.masked_fill(~self._visible(batch, windowed), -math.inf)
        if model.softmax_type != "vanilla":
            sinks = self.weights.get(f"{name}.sinks.weight", scores.new_zeros(q.shape[2]))
            scores = torch.cat([scores, sinks.view(-1, 1, 1).expand_as(scores[..., :1])], -1)
        out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., : k.shape[1]], v).flatten(2)
        if model.attention_output_gate:
            out = out * self._linear(f"{name}.gate", x).sigmoid()
        return self._linear(f"{name}.out", out)

    def _heads(self, name: str, x: Tensor) -> Iterator[Tensor]:
        model = self.model
        for part in "qkv":
            y = self._linear(f"{name}.{part}", x)
            if model.clip_qkv is not None:
                y = y.clamp(-model.clip_qkv, model.clip_qkv)
            if model.qk_layernorm and part != "v":
                together = model.head_width if model.qk_layernorm_scope == "head" else y.shape[-1]
                y = self._norm(f"{name}.{part}_norm", y.unflatten(-1, (-1, together))).flatten(2)
            yield y.unflatten(-1, (-1, model.head_width))

    def _latent_heads(self, name: str, x: Tensor, windowed: bool, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        model, heads, still = self.model, self.model.num_attention_heads, self.model.qk_head_dim

        def expand(part: str, latent: Tensor) -> Tensor:
            if model.qk_layernorm:
                latent = self._norm(f"{name}.{part}_norm", latent, model.latent_norm_epsilon)
            return self._linear(f"{name}.{part}_up", latent)

        q = expand("q", self._linear(f"{name}.q_down", x)) if model.q_lora_rank else self._linear(f"{name}.q", x)
        down = self._linear(f"{name}.kv_down", x)
        q, kv = (each.unflatten(-1, (heads, -1)) for each in (q, expand("kv", down[..., : model.kv_lora_rank])))
        shared = rotate(model, down[:, :, None, model.kv_lora_rank :], windowed, batch).expand(-1, -1, heads, -1)
        q = torch.cat([q[..., :still], rotate(model, q[..., still:], windowed, batch)], -1)
        return q, torch.cat([kv[..., :still], shared], -1), kv[..., still:]

    def _mlp(self, name: str, x: Tensor) -> Tensor:
        model = self.model
        up = self._linear(f"{name}.up", x)
        if model.swiglu or model.geglu or model.quick_geglu:
            limit = model.activation_func_clamp_value or math.inf
            gate, up = self._linear(f"{name}.gate", x).clamp(max=limit), up.clamp(-limit, limit)
            gate = (
                F.gelu(gate, approximate="tanh")
                if model.geglu
                else gate * (gate * (1 if model.swiglu else 1.702)).sigmoid()
            )
            inner = gate * (up + model.glu_linear_offset)
        elif model.squared_relu:
            inner = up.relu().square()
        elif model.xielu:
            above, below = (
                self.weights[f"{name}.xielu_{side}.weight"].exp().log1p() for side in ("positive", "negative")
            )
            inner = up / 2 + torch.where(up > 0, above * up**2, (below + 0.5) * (up.clamp(max=-1e-6).exp() - 1 - up))
        else:
            exact = (model.no_bias_gelu_fusion or model.disable_bias_linear) and not model.openai_gelu
            inner = F.gelu(up, approximate="none" if exact else "tanh")
        return self._linear(f"{name}.down", inner)

    def _experts(self, name: str, x: Tensor, batch: Batch) -> Tensor:
        bias = self.weights.get(f"{name}.router.expert_bias")
        weights = route(self.moe, name, self._linear(f"{name}.router", x), bias, batch, self.routing)
        outputs = torch.stack([self._mlp(f"{name}.experts.{e}", x) for e in range(weights.shape[-1])], dim=-1)
        mixed = (outputs * weights[:, :, None]).sum(-1)
        if not self.moe.moe_shared_expert_intermediate_size:
            return mixed
        gate = self._linear(f"{name}.shared_gate", x).sigmoid() if self.moe.moe_shared_expert_gate else 1
        return mixed + gate * self._mlp(f"{name}.shared", x)
