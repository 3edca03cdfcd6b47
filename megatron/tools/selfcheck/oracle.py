"""The model and its training step as one process would compute them, in plain PyTorch.

Every layout is judged against this file, so it shares no code with the trainer and is written for the eye: weights
are a dict of logical tensors, masks are dense, every expert runs on every token, and the optimizers are PyTorch's.
It has no dropout.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, product

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.batch import Batch
from megatron.config.model import ModelConfig
from megatron.config.moe import MoEConfig
from megatron.config.optimizer import OptimizerConfig
from megatron.tools.selfcheck.oracle_optimizers import oracle_optimizer
from megatron.tools.selfcheck.oracle_recurrent import MIXERS, Mixer


def symbols_of(model: ModelConfig, moe: MoEConfig, index: int) -> str:
    """A layer's sublayers, as in Megatron's patterns."""
    last, every = min(index, model.num_layers - 1), model.linear_attention_freq
    if pattern := model.hybrid_layer_pattern:
        return (index > last and model.mtp_hybrid_override_pattern) or pattern[last]
    mixer = model.layer_mixers[last] if model.layer_mixers else "*"
    if model.experimental_attention_variant and every:
        mixer = "G" if (every[last] if isinstance(every, tuple) else (last + 1) % every) else "*"
    return mixer + ("E" if moe.num_experts and moe.has_experts(last) else "-")


def placement_of(model: ModelConfig, symbols: str) -> str:
    return "pre" if model.recurrent_pre_norm and symbols[0] in MIXERS else model.norm_placement


def site_of(symbol: str) -> str:
    return "mlp" if symbol in "-E" else "attention"


def shapes(model: ModelConfig, moe: MoEConfig) -> dict[str, tuple[int, ...]]:
    """Every logical tensor of the model."""
    hidden, width = model.hidden_size, model.head_width
    found: dict[str, tuple[int, ...]] = {"embedding.weight": (model.vocab_size, hidden)}

    def add(name: str, shape: tuple[int, ...], bias: bool) -> None:
        found[f"{name}.weight"] = shape
        if bias:
            found[f"{name}.bias"] = shape[:1]

    def add_norm(name: str, size: int) -> None:
        add(name, (size,), model.normalization == "LayerNorm")

    def add_mlp(name: str, size: int) -> None:
        for part in ("gate", "up") if model.swiglu or model.geglu or model.quick_geglu else ("up",):
            add(f"{name}.{part}", (size, hidden), model.bias)
        add(f"{name}.down", (hidden, size), model.bias)
        for side in ("positive", "negative") if model.xielu else ():
            add(f"{name}.xielu_{side}", (1,), False)

    def add_attention(name: str) -> None:
        heads = model.num_attention_heads
        for part, count in (("q", heads), ("k", model.kv_heads), ("v", model.kv_heads)):
            add(f"{name}.{part}", (count * width, hidden), model.qkv_bias)
            if model.qk_layernorm and part != "v":
                add_norm(f"{name}.{part}_norm", width if model.qk_layernorm_scope == "head" else count * width)
        if model.attention_output_gate:
            add(f"{name}.gate", (heads * width, hidden), model.qkv_bias)
        add(f"{name}.out", (hidden, heads * width), model.bias)

    def add_latent_attention(name: str) -> None:
        heads, still, rotated = model.num_attention_heads, model.qk_head_dim, model.qk_pos_emb_head_dim
        add(
            f"{name}.q_up" if model.q_lora_rank else f"{name}.q",
            (heads * (still + rotated), model.q_lora_rank or hidden),
            False,
        )
        add(f"{name}.kv_up", (heads * (still + model.v_head_dim), model.kv_lora_rank), False)
        for part, rank, more in (("q", model.q_lora_rank, 0), ("kv", model.kv_lora_rank, rotated)):
            if rank:
                add(f"{name}.{part}_down", (rank + more, hidden), False)
            if rank and model.qk_layernorm:
                add_norm(f"{name}.{part}_norm", rank)
        add(f"{name}.out", (hidden, heads * model.v_head_dim), model.bias)

    if model.position_embedding_type == "learned_absolute":
        add("positions", (model.max_position_embeddings, hidden), False)
    for index in range(model.num_layers + (model.mtp_num_layers or 0)):
        layer = f"layers.{index}"
        if index >= model.num_layers:
            add(f"{layer}.join", (hidden, 2 * hidden), False)
            for stem in ("embedding", "hidden", "final"):
                add_norm(f"{layer}.{stem}_norm", hidden)
        symbols = symbols_of(model, moe, index)
        stems = {"pre": ["norm"], "post": ["post_norm"], "both": ["norm", "post_norm"]}[placement_of(model, symbols)]
        for stem, symbol in product(stems, symbols):
            add_norm(f"{layer}.{site_of(symbol)}_{stem}", hidden)
        if mixer := MIXERS.get(symbols[0]):
            found |= {f"{layer}.{mixer.name}.{name}": shape for name, shape in mixer.shapes(model).items()}
        elif symbols[0] in "*+":
            (add_latent_attention if model.multi_latent_attention else add_attention)(f"{layer}.attention")
            if model.softmax_type == "learnable":
                add(f"{layer}.attention.sinks", (model.num_attention_heads,), False)
        if "-" in symbols:
            add_mlp(f"{layer}.mlp", model.mlp_width)
        if "E" not in symbols or not moe.num_experts:
            continue
        add(f"{layer}.moe.router", (moe.num_experts, hidden), moe.moe_router_bias)
        if moe.moe_shared_expert_gate and moe.moe_shared_expert_intermediate_size:
            add(f"{layer}.moe.shared_gate", (1, hidden), False)
        if moe.moe_router_enable_expert_bias:
            found[f"{layer}.moe.router.expert_bias"] = (moe.num_experts,)
        for expert in range(moe.num_experts):
            add_mlp(f"{layer}.moe.experts.{expert}", moe.moe_ffn_hidden_size or model.mlp_width)
        if moe.moe_shared_expert_intermediate_size:
            add_mlp(f"{layer}.moe.shared", moe.moe_shared_expert_intermediate_size)
    add_norm("final_norm", hidden)
    if not model.tied:
        add("output", (model.vocab_size, hidden), False)
    return found


@dataclass
class Routing:
    """What the routers saw in one global batch."""

    # A layer's mean over a micro-batch's tokens, without its coefficient, and the number of those tokens.
    terms: dict[str, list[tuple[Tensor, int]]] = field(default_factory=lambda: defaultdict(list))
    loads: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))  # by the MoE layer's name


def examples_of(batch: Batch) -> list[tuple[int, list[int]]]:
    """Each example's row, and the positions of its tokens. Padding is in none."""
    rows, length = batch.tokens.shape
    starts = [[0] * length] * rows if batch.first_keys is None else batch.first_keys.tolist()
    padding = [[False] * length] * rows if batch.padding is None else batch.padding.tolist()
    found = defaultdict(list)
    for row, position in product(range(rows), range(length)):
        if not padding[row][position]:
            found[row, starts[row][position]].append(position)
    return [(row, positions) for (row, _), positions in found.items()]


class Oracle:
    """`weights` are copied, and their type and device are the computation's."""

    def __init__(
        self, model: ModelConfig, moe: MoEConfig, optimizer: OptimizerConfig, weights: dict[str, Tensor]
    ) -> None:
        self.model, self.moe, self.options = model, moe, optimizer
        self.weights = {name: value.clone() for name, value in weights.items()}
        self.parameters = {n: w.requires_grad_() for n, w in self.weights.items() if not n.endswith("expert_bias")}
        self.routing = Routing()
        self.further = torch.empty(0, 2, 0)  # of multi-token prediction: [micro-batch, summed loss or tokens, depth]
        groups = [{"params": [value], "name": name} for name, value in self.parameters.items()]
        self.optimizer = oracle_optimizer(optimizer, groups)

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

    def backward(self, batches: Sequence[Batch]) -> tuple[float, dict[str, Tensor]]:
        """The logged loss and the raw gradients of one global batch, given as its micro-batches."""
        self.routing = Routing()
        trunks = [self._trunk(batch) for batch in batches]
        sums = torch.stack([self._summed_loss(x, batch.labels, batch.loss_mask) for x, batch in zip(trunks, batches)])
        self.further = torch.stack([self._further_losses(x, batch) for x, batch in zip(trunks, batches)])
        means = self.further[:, 0] / self.further[:, 1].clamp(min=1)
        further = self.model.mtp_loss_scaling_factor * means.sum(1) / (self.model.mtp_num_layers or 1)
        counts = torch.stack([batch.loss_mask.sum() for batch in batches]).to(sums.dtype)
        loss = sums.sum() / counts.sum().clamp(min=1)

        routers = torch.zeros_like(loss)
        for name, terms in self.routing.terms.items():
            coefficient = self.moe.moe_z_loss_coeff if name == "z_loss" else self.moe.moe_aux_loss_coeff
            for mean, tokens in terms:
                per_token = self.options.calculate_per_token_loss
                share = tokens / counts.sum().clamp(min=1) if per_token else 1 / len(batches)
                routers = routers + (coefficient or 0) * share * mean
        if self.options.calculate_per_token_loss:
            objective = loss + routers + (further * counts).sum() / counts.sum().clamp(min=1)
        else:
            objective = (sums / counts.clamp(min=1)).mean() + routers + further.mean()
        gradients = torch.autograd.grad(objective, list(self.parameters.values()), materialize_grads=True)
        return loss.item(), dict(zip(self.parameters, gradients))

    def step(self, batches: Sequence[Batch], lr: float, decoupled_lr: float, weight_decay: float) -> dict[str, float]:
        """One update. Returns what a log line would show."""
        loss, gradients = self.backward(batches)
        norm = math.sqrt(sum(gradient.square().sum().item() for gradient in gradients.values()))
        logged = {
            name: sum(mean.item() * tokens for mean, tokens in terms) / sum(tokens for _, tokens in terms)
            for name, terms in self.routing.terms.items()
        }
        for depth, (total, tokens) in enumerate(self.further.sum(0).T.tolist(), 1):
            logged[f"mtp_{depth} loss"] = total / (tokens or 1)
        if self.options.skip_grad_norm is None or norm <= self.options.skip_grad_norm:
            clip = min(1, self.options.clip_grad / (norm + 1e-6)) if self.options.clip_grad > 0 else 1
            for group in self.optimizer.param_groups:
                name, (value,) = group["name"], group["params"]
                value.grad = gradients[name] * clip
                group["lr"] = decoupled_lr if name in ("embedding.weight", "output.weight") else lr
                group["weight_decay"] = weight_decay if value.dim() > 1 else 0
            self.optimizer.step()
            if self.moe.moe_router_enable_expert_bias:
                for name, loads in self.routing.loads.items():
                    load = torch.stack(loads).sum(0)
                    change = self.moe.moe_router_bias_update_rate * (load.mean() - load).sign()
                    self.weights[f"{name}.router.expert_bias"] += change
        return {"loss": loss, "grad_norm": norm, **logged}

    def _summed_loss(self, x: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
        losses = F.cross_entropy(self._output(x).flatten(0, 1), labels.flatten(), reduction="none")
        return (losses * mask.flatten()).sum()

    def _further_losses(self, x: Tensor, batch: Batch) -> Tensor:
        """The summed loss of each depth of multi-token prediction, and the tokens in each sum."""
        model, found = self.model, x.new_zeros(2, self.model.mtp_num_layers or 0)
        for depth in range(found.shape[1]):
            layer = f"layers.{model.num_layers + depth}"
            given = batch.tokens, batch.labels, batch.loss_mask
            tokens, labels, mask = shifted = [torch.zeros_like(each) for each in given]
            for (row, at), (source, target) in product(examples_of(batch), zip(given, shifted)):
                reaching = [position for position in at if position + depth + 1 in at]
                target[row, reaching] = source[row, [position + depth + 1 for position in reaching]]
            ahead = self.weights["embedding.weight"][tokens] * model.embedding_multiplier
            both = [self._norm(f"{layer}.embedding_norm", ahead), self._norm(f"{layer}.hidden_norm", x)]
            x = self._layer(layer, depth, self._linear(f"{layer}.join", torch.cat(both, -1)), batch)
            x = self._norm(f"{layer}.final_norm", x)
            found[0, depth], found[1, depth] = self._summed_loss(x, labels, mask), mask.sum()
        return found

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
            scale = self._yarn_magnitude(model.mscale_all_dim) ** 2 / math.sqrt(q.shape[-1])
        else:
            q, k, v = self._heads(name, x)
            scale = 1 / math.sqrt(model.head_width)
            skips = (
                bare[index % len(bare)] == 1
                if isinstance(bare, tuple)
                else bare is not None and (index + 1) % bare == 0
            )
            if model.position_embedding_type in ("rope", "yarn", "longrope") and not skips:
                q, k = self._rotate(q, windowed, batch), self._rotate(k, windowed, batch)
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
        shared = self._rotate(down[:, :, None, model.kv_lora_rank :], windowed, batch).expand(-1, -1, heads, -1)
        q = torch.cat([q[..., :still], self._rotate(q[..., still:], windowed, batch)], -1)
        return q, torch.cat([kv[..., :still], shared], -1), kv[..., still:]

    def _yarn_magnitude(self, weight: float) -> float:
        stretch = self.model.rotary_scaling_factor
        return 1 + weight * math.log(stretch) / 10 if stretch > 1 else 1

    def _stretch(self, frequency: Tensor, base: float, batch: Batch) -> tuple[Tensor, float]:
        """The frequencies after any scaling, and the factor on cosines and sines."""
        model, width = self.model, 2 * len(frequency)
        kind = (model.rope_type or "yarn") if model.multi_latent_attention else model.position_embedding_type
        stretch, context = model.rotary_scaling_factor, model.yarn_original_max_position_embeddings
        if model.use_rope_scaling:
            kept = ((8192 * frequency / (2 * math.pi) - 1) / 3).clamp(0, 1)
            frequency = (1 - kept) * frequency / model.rope_scaling_factor + kept * frequency
        frequency = frequency / (model.rotary_seq_len_interpolation_factor or 1)
        if kind == "longrope":
            divisors = frequency.new_tensor(model.longrope_short_factor).repeat(*batch.tokens.shape, 1, 1)
            for row, at in examples_of(batch):
                length = int(batch.position_ids[row, at].max()) + 1 if batch.own_positions else at[-1] - at[0] + 1
                if length > context:
                    divisors[row, at] = frequency.new_tensor(model.longrope_long_factor)
            own = math.sqrt(1 + math.log(stretch) / math.log(context)) if stretch > 1 else 1
            return frequency / divisors, model.rope_attention_factor or own
        if kind != "yarn":
            return frequency, 1
        low, high = (
            width * math.log(context / (2 * math.pi * turns)) / (2 * math.log(base))
            for turns in (model.yarn_beta_fast, model.yarn_beta_slow)
        )
        if not model.no_yarn_correction_range_round_to_int:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, width - 1)
        if low == high:
            high += 0.001
        slow = frequency.new_tensor([min(max((i - low) / (high - low), 0), 1) for i in range(width // 2)])
        own = self._yarn_magnitude(model.mscale) / self._yarn_magnitude(model.mscale_all_dim)
        return slow * frequency / stretch + (1 - slow) * frequency, model.rope_attention_factor or own

    def _rotate(self, x: Tensor, windowed: bool, batch: Batch) -> Tensor:
        model = self.model
        rotated = int(x.shape[-1] * model.rotary_percent)
        pair = torch.arange(rotated // 2, device=x.device)
        base = model.window_rotary_base if windowed and model.window_rotary_base else model.rotary_base
        frequency, factor = base ** (-2 * pair.double() / rotated), 1.0
        if not (windowed and model.no_window_rope_scaling):
            frequency, factor = self._stretch(frequency, base, batch)
        positions = batch.position_ids if batch.own_positions else torch.arange(x.shape[1], device=x.device)
        angle = positions[..., None, None] * frequency
        cos, sin = (factor * angle.cos()).to(x.dtype), (factor * angle.sin()).to(x.dtype)
        neighbours = model.rotary_interleaved or model.multi_latent_attention
        first, second = (2 * pair, 2 * pair + 1) if neighbours else (pair, pair + rotated // 2)
        a, b = x[..., first], x[..., second]
        return x.index_copy(-1, first, a * cos - b * sin).index_copy(-1, second, b * cos + a * sin)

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
        weights = self._route(name, self._linear(f"{name}.router", x), batch)
        outputs = torch.stack([self._mlp(f"{name}.experts.{e}", x) for e in range(weights.shape[-1])], dim=-1)
        mixed = (outputs * weights[:, :, None]).sum(-1)
        if not self.moe.moe_shared_expert_intermediate_size:
            return mixed
        gate = self._linear(f"{name}.shared_gate", x).sigmoid() if self.moe.moe_shared_expert_gate else 1
        return mixed + gate * self._mlp(f"{name}.shared", x)

    def _route(self, name: str, logits: Tensor, batch: Batch) -> Tensor:
        """Each token's weight for each expert, [batch, sequence, experts]: 0 for the experts that it does not visit."""
        moe, k, experts = self.moe, self.moe.moe_router_topk, logits.shape[-1]
        sigmoid = moe.moe_router_score_function == "sigmoid"
        scores = logits.sigmoid() if sigmoid else logits.softmax(-1)
        ranking = scores + self.weights.get(f"{name}.router.expert_bias", 0)
        if moe.moe_router_num_groups and moe.moe_router_group_topk:
            ranking = ranking if sigmoid or moe.moe_router_pre_softmax or moe.moe_router_enable_expert_bias else logits
            best = moe.moe_router_group_score_topk or k // moe.moe_router_group_topk
            groups = ranking.chunk(moe.moe_router_num_groups, -1)
            totals = torch.stack([group.sort(descending=True).values[..., :best].sum(-1) for group in groups], -1)
            places = (
                totals.argsort(descending=True, stable=True).argsort().repeat_interleave(experts // len(groups), -1)
            )
            ranking = torch.where(places < moe.moe_router_group_topk, ranking, -math.inf)
        chosen = _best(ranking, k)
        weights = scores * chosen
        if k > 1 if sigmoid else not moe.moe_router_pre_softmax:
            weights = weights / weights.sum(-1, keepdim=True)
        weights = weights * (moe.moe_router_topk_scaling_factor or 1)

        examples = [[row * logits.shape[1] + position for position in at] for row, at in examples_of(batch)]
        real = sorted(place for example in examples for place in example)
        if moe.moe_aux_loss_coeff and moe.moe_router_load_balancing_type != "none" and real:
            # Equations 17 to 20 of the DeepSeek-V3 report. The counts know neither the bias nor the groups.
            top, shares = _best(scores, k).flatten(0, 1), (scores / scores.sum(-1, keepdim=True)).flatten(0, 1)
            by_example = moe.moe_router_load_balancing_type == "seq_aux_loss"
            pools = examples if by_example else [real]
            terms = [len(at) * experts / k * (top[at].mean(0) * shares[at].mean(0)).sum() for at in pools]
            key = "seq_load_balancing_loss" if by_example else "load_balancing_loss"
            self.routing.terms[key].append((torch.stack(terms).sum() / len(real), len(real)))
        if moe.moe_z_loss_coeff and real:
            self.routing.terms["z_loss"].append((logits.flatten(0, 1)[real].logsumexp(-1).square().mean(), len(real)))

        if moe.moe_expert_capacity_factor is not None:
            capacity, kept = math.ceil(len(real) * k / experts * moe.moe_expert_capacity_factor), chosen * 0
            for expert, column in enumerate(weights.flatten(0, 1).T.tolist()):
                kept.view(-1, experts)[_kept({at: column[at] for at in real if column[at]}, capacity), expert] = 1
            chosen, weights = kept, weights * kept
        self.routing.loads[name].append(chosen.flatten(0, 1)[real].sum(0))
        return weights


def _best(ranking: Tensor, k: int) -> Tensor:
    """1 for each token's k best experts, and 0 for the others. Of equal ones, the first is better."""
    return (ranking.argsort(descending=True, stable=True).argsort() < k).to(ranking.dtype)


def _kept(weights: dict[int, float], capacity: int) -> list[int]:
    """The tokens that an expert keeps. Weights within 2^-15 of the last that fits are equal, and go by their order."""
    if len(weights) <= capacity:
        return list(weights)
    last = sorted(weights.values())[-capacity]
    evened = {at: last if abs(weight - last) <= last * 2**-15 else weight for at, weight in weights.items()}
    return sorted(evened, key=lambda at: (-evened[at], at))[:capacity]
