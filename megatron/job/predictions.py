"""A job that takes only a checkpoint's weights may add or drop layers of multi-token prediction."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from megatron.checkpoint import Source
from megatron.checkpoint.pieces import Stored
from megatron.checkpoint.source import Tensors
from megatron.config import Config
from megatron.parallel.initial import initialise
from megatron.parallel.shards import Shard
from megatron.spec.model import spec_of
from megatron.spec.weights import Weight


def with_predictions_of(config: Config, source: Source) -> Source:
    """Returns the source without the layers past the job's count, and with initial values for those past its own."""
    saved, wanted, first = source.model.mtp_num_layers or 0, config.model.mtp_num_layers or 0, config.model.num_layers
    if saved == wanted:
        return source
    odd = tuple(f"layers.{first + depth}." for depth in range(*sorted((saved, wanted))))

    def index() -> Tensors:
        kept = {name: stored for name, stored in source.tensors["weight"].items() if not name.startswith(odd)}
        new = [weight for name, weight in spec_of(config).weights.items() if name.startswith(odd)]
        drawn = {w.name: Stored.whole(w.shape, torch.float32, partial(initial_value, w, config.run.seed)) for w in new}
        return {"weight": kept | drawn}

    fate = "the new layers start at their initial values" if wanted > saved else "the spare layers are left behind"
    notice = f"--mtp-num-layers is {saved} in {source.path} and {wanted} here, so {fate}"
    flags = source.flags | {"mtp_num_layers": config.model.mtp_num_layers}
    return replace(source, flags=flags, index=index, notices=[*source.notices, notice])


def initial_value(weight: Weight, seed: int) -> Tensor:
    whole = Shard(weight.name, weight.shape, (0,) * len(weight.shape), torch.empty(weight.shape))
    initialise([(whole, weight)], seed)
    return whole.tensor
