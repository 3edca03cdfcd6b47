"""Run by the peers' Python, under torchrun: loads exports with Megatron Core's own loader, and saves its logits,
and the model again in both of Megatron's formats.

    megatron_peer.py TOKENS TP EP EXPORT...

The model is built from the `args` in each export, with Megatron's local layers. Three things stand in for CUDA: the
current device is the CPU, there is no generator to fork (nor dropout to need one), and the causal mask is passed in.
Latent attention needs a fourth: the local attention takes values only as wide as its keys, so PyTorch's replaces it.
"""

import dataclasses
import sys
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.activations import quick_gelu, squared_relu
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec
from megatron.core.transformer import MLATransformerConfig, TransformerConfig, multi_latent_attention
from megatron.core.transformer.moe import moe_utils


class NarrowValues(torch.nn.Module):
    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        heads = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        return F.scaled_dot_product_attention(*heads, is_causal=True, scale=self.scale).permute(2, 0, 1, 3).flatten(2)


def build(args, tp, ep):
    """As Megatron-LM, which is not on PyPI, makes a model of its arguments."""
    etp = 1 if args.num_experts and args.add_bias_linear else tp
    parallel_state.initialize_model_parallel(tp, expert_model_parallel_size=ep, expert_tensor_parallel_size=etp)
    kind = MLATransformerConfig if args.multi_latent_attention else TransformerConfig
    gate = F.silu if args.swiglu else quick_gelu if args.quick_geglu else None
    values = {each.name: vars(args)[each.name] for each in dataclasses.fields(kind) if each.name in args}
    values |= {
        "tensor_model_parallel_size": tp,
        "expert_model_parallel_size": ep if args.num_experts else 1,
        "expert_tensor_parallel_size": etp,
        "num_moe_experts": args.num_experts,
        "gated_linear_unit": gate is not None,
        "activation_func": gate or (squared_relu if args.squared_relu else F.gelu),
        "bias_activation_fusion": args.bias_gelu_fusion,
        "use_cpu_initialization": True,
    }
    if args.multi_latent_attention:
        values["rope_type"] = args.rope_type or "yarn"
    config = kind(**values)
    for name in ("original_max_position_embeddings", "beta_fast", "beta_slow", "correction_range_round_to_int"):
        setattr(config, f"yarn_{name}", getattr(args, f"yarn_{name}"))
    for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim"):
        setattr(config, f"yarn_{name}", getattr(args, name))
    layers = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization=args.normalization)
    for layer in layers.layer_specs if args.multi_latent_attention else ():
        layer.submodules.self_attention.submodules.core_attention = NarrowValues
    return GPTModel(
        config,
        layers,
        args.padded_vocab_size,
        args.max_position_embeddings,
        parallel_output=False,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        mtp_block_spec=get_gpt_mtp_block_spec(config, layers, use_transformer_engine=False),
    ).eval()


def save(model, args, export, tp, ep):
    """With the arguments that Megatron has. Only the tensors tell of a router's bias."""
    args = Namespace(**vars(args) | {"tensor_model_parallel_size": tp, "expert_model_parallel_size": ep})
    args.expert_tensor_parallel_size = model.config.expert_tensor_parallel_size
    del args.moe_router_bias
    common = {"args": args, "iteration": 4, "checkpoint_version": 3.0}
    (folder := export.with_name("export-torch_dist")).mkdir(exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(common | {"model": model.sharded_state_dict()}, str(folder))
    rank = f"mp_rank_{dist.get_rank() % tp:02d}" + (f"_{dist.get_rank():03d}" if ep > 1 else "")
    (folder := export.with_name("export-torch") / rank).mkdir(parents=True)
    torch.save(common | {"model": model.state_dict_for_save_checkpoint()}, folder / "model_optim_rng.pt")


def main(tokens, tp, ep, *exports):
    tokens, tp, ep = torch.load(tokens), int(tp), int(ep)
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    torch.ones = lambda *size, ones=torch.ones, device=None, **more: ones(*size, **more)  # for a window's mask
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: nullcontext()
    moe_utils.te_general_gemm = None  # 0.16.1 leaves it undefined without Transformer Engine
    multi_latent_attention.TELinear = ()  # and tests layers against None
    dist.init_process_group("gloo")
    rows, length = tokens.shape
    hidden = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    for export in map(Path, exports):
        folder = export / f"iter_{int((export / 'latest_checkpointed_iteration.txt').read_text()):07d}"
        model = build(dist_checkpointing.load_common_state_dict(str(folder))["args"], tp, ep)
        state = dist_checkpointing.load({"model": model.sharded_state_dict()}, str(folder))
        model.load_state_dict(state["model"], strict=True)
        # Multi-token prediction would need labels, and changes no logit.
        with (
            torch.no_grad(),
            patch.object(model, "mtp_process", False),
            patch.object(model.config, "mtp_num_layers", None),
        ):
            logits = model(tokens, torch.arange(length).expand(rows, length), hidden)
        position = state["iteration"], state["args"].consumed_train_samples
        torch.save((logits, position), export.parent / f"{export.name}-{tp}-{ep}-{dist.get_rank()}.pt")
        save(model, state["args"], export, tp, ep)
        parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
