"""Runs one small job twice, on the trainer's ranks and on the oracle, and measures how far apart they end.

Both start from the same random weights, with no gain at 1 and no bias at 0, and see the same batches. Each rank's
shards are compared with their own rectangles of the oracle's tensors, so replicas are checked as well.
"""

import dataclasses
import math
import zlib
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from megatron.batch import Batch
from megatron.config import Config, parse
from megatron.config.layout import Layout
from megatron.engine.step import Engine
from megatron.optim.optimizer import Rates
from megatron.parallel.mesh import Mesh
from megatron.parallel.shards import Shard
from megatron.tools.selfcheck.oracle import Oracle, shapes

# The sizes have few divisors, so that most cuts are uneven. A case's own flags come later, and win.
SMALL = """--num-layers 2 --hidden-size 24 --num-attention-heads 4 --kv-channels 8 --ffn-hidden-size 22
    --seq-length 13 --max-position-embeddings 16 --micro-batch-size 3 --padded-vocab-size 67
    --attention-dropout 0 --hidden-dropout 0 --lr 0.01 --train-iters 100"""
LLAMA = """--normalization RMSNorm --swiglu --position-embedding-type rope --disable-bias-linear
    --untie-embeddings-and-output-weights"""
LATENT = """--multi-latent-attention --position-embedding-type rope --q-lora-rank 7 --kv-lora-rank 5 --qk-head-dim 6
    --qk-pos-emb-head-dim 4 --v-head-dim 7"""
YARN = "--rotary-scaling-factor 8 --original-max-position-embeddings 64 --yarn-beta-fast 4 --rotary-base 100"
WINDOWS = "--window-size 4,0 --window-attn-skip-freq 2"
DELTA_NET = """--normalization RMSNorm --linear-num-key-heads 3 --linear-num-value-heads 6 --linear-key-head-dim 5
    --linear-value-head-dim 7"""
MAMBA = "--mamba-num-heads 5 --mamba-num-groups 1 --mamba-head-dim 6 --mamba-state-dim 7"
# What each of these families adds to a plain layer, at this size.
FAMILIES = {
    "Gemma 3": f"""--normalization RMSNorm --position-embedding-type rope --geglu --norm-placement both --qk-layernorm
        {WINDOWS} --window-rotary-base 50 --no-window-rope-scaling --rotary-seq-len-interpolation-factor 4
        --apply-layernorm-1p --embedding-multiplier 5 --attention-multiplier 0.2""",
    "OLMo 3": f"""{LLAMA} --norm-placement post --qk-layernorm --qk-layernorm-scope projection {WINDOWS}
        --position-embedding-type yarn {YARN} --no-window-rope-scaling""",
    "GPT-OSS": f"""--quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 1.5 --softmax-type learnable
        {WINDOWS} --position-embedding-type yarn {YARN} --no-yarn-correction-range-round-to-int""",
    "DeepSeek-V3": f"""{LLAMA} {LATENT} --qk-layernorm --latent-norm-epsilon 0.01 {YARN} --mscale-all-dim 0.7
        --mtp-num-layers 1""",
    "Qwen3.5": f"""{LLAMA} {DELTA_NET} --experimental-attention-variant gdn --linear-attention-freq 2 --qk-layernorm
        --attention-output-gate --rotary-percent 0.5""",
    "Granite 4": f"{LLAMA} {MAMBA} --layer-mixers M* --residual-multiplier 0.3",
}
DOCUMENTS = "--reset-attention-mask --reset-position-ids --eod-mask-loss"
LR, DECOUPLED_LR, WEIGHT_DECAY = 0.01, 0.02, 0.1
RATES = Rates(lr=LR, decoupled_lr=DECOUPLED_LR, weight_decay=WEIGHT_DECAY)
CPU = torch.device("cpu")
# Some gradients are 0 but for rounding (the keys' bias without RoPE), so no tensor's scale is taken to be less
# than this share of the largest one's.
SMALLEST_SCALE = 0.01


@dataclass(frozen=True)
class Case:
    """A job: the small model, changed by `flags`, on `world` ranks."""

    world: int
    flags: str = ""
    steps: int = 0  # updates that follow the first backward pass
    micro_batches: int = 2
    precision: str = "--fp64"
    seed: int = 0

    @cached_property
    def config(self) -> Config:
        return parse(f"{SMALL} {self.precision} {self.flags}".split(), self.world)

    def __str__(self) -> str:
        return " ".join(f"{self.world} ranks: {self.precision} {self.flags}".split())


@dataclass
class Outcome:
    """What one rank, or the oracle, ended with. The shards are copies on the host."""

    numbers: dict[str, float] = field(default_factory=dict)
    shards: dict[str, list[Shard]] = field(default_factory=dict)  # "gradient", and "weight" after any steps
    graphs: str = ""  # "replayed", or why a capture that should have worked did not


def random_weights(config: Config, seed: int = 0) -> dict[str, Tensor]:
    """Draws weights in float64, at values that bfloat16 holds exactly, so that every precision starts from the same
    model.
    """
    weights = {}
    for name, shape in shapes(config.model, config.moe).items():
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        values = torch.randn(shape, generator=generator) * (shape[-1] ** -0.5 if len(shape) > 1 else 0.1)
        if name.endswith("norm.weight") and not config.model.apply_layernorm_1p:
            values += 1
        if name.endswith("a_log.weight"):  # so that a state is remembered for many tokens
            values -= 2
        weights[name] = values.bfloat16().double()
    return weights


def random_batches(
    config: Config, count: int, iteration: int = 0, dp_rank: int = 0, device: torch.device = CPU
) -> list[Batch]:
    """One data-parallel rank's micro-batches, with padding and documents of random lengths where the flags allow."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{iteration} {dp_rank}".encode()))
    shape, vocabulary = (config.run.micro_batch_size, config.model.seq_length), config.model.vocab_size
    position = torch.arange(shape[1]).expand(shape)
    batches = []
    for _ in range(count):
        tokens, labels = torch.randint(vocabulary, (2, *shape), generator=generator)
        ends = torch.rand(shape, generator=generator) < 0.2
        starts = (position * ends.roll(1, dims=1)).cummax(dim=1).values
        mask, padding = torch.ones(shape), None
        if config.data.eod_mask_loss:
            padding = torch.zeros(shape, dtype=torch.bool)
            padding[0, shape[1] - shape[1] // 4 :] = True
            mask = ~ends & ~padding
        if config.data.reset_attention_mask:
            tokens[position == starts] = 0  # as with a BOS, which gives equal router weights but for the last bit
        position_ids = position - starts if config.data.reset_position_ids else position.contiguous()
        first_keys = starts if config.data.reset_attention_mask else None
        batches.append(Batch(tokens, labels, mask.float(), position_ids, first_keys, padding=padding).to(device))
    return batches


def build_engine(case: Case, mesh: Mesh) -> Engine:
    """This rank's part of the job, holding the random weights. Collective."""
    engine = Engine(case.config, mesh)
    load_weights(engine, random_weights(case.config, case.seed))
    return engine


def load_weights(engine: Engine, weights: dict[str, Tensor]) -> None:
    with torch.no_grad():
        for shard in engine.state()["weight"]:
            shard.write(weights[shard.name][shard.index])
    engine.weights_changed()


def copies(shards: list[Shard]) -> list[Shard]:
    return [dataclasses.replace(s, tensor=s.read().to(CPU, torch.float64, copy=True), remainder=None) for s in shards]


def run_engine(case: Case, mesh: Mesh) -> Outcome:
    """This rank's side of the comparison. Collective."""
    engine = build_engine(case, mesh)

    def batches(iteration: int) -> list[Batch]:
        return random_batches(case.config, case.micro_batches, iteration, mesh.dp.rank, mesh.device)

    outcome = Outcome({"loss": engine.backward(batches(0), 0).item()}, {"gradient": copies(engine.gradients())})
    for iteration in range(1, case.steps + 1):
        result = engine.step(batches(iteration), iteration, RATES)
        for name, value in {"loss": result.loss, "grad_norm": result.grad_norm, **result.extra}.items():
            outcome.numbers[f"{name} of step {iteration}"] = value
    if case.steps:
        outcome.numbers["validation loss"] = engine.evaluate(batches(0))
        outcome.shards["weight"] = copies(engine.state()["weight"])
    outcome.graphs = engine.graphs.failure or ("replayed" if engine.graphs.replays else "")
    mesh.release_graphs()
    return outcome


def run_oracle(case: Case, device: torch.device = CPU) -> Outcome:
    """The other side, on one process, in float64 whatever the case's precision."""
    config = case.config
    weights = {name: value.to(device) for name, value in random_weights(config, case.seed).items()}
    oracle = Oracle(config.model, config.moe, config.optimizer, weights)
    dp_ranks = range(Layout.of(config, case.world).dp)

    def batches(iteration: int) -> list[Batch]:
        return [b for rank in dp_ranks for b in random_batches(config, case.micro_batches, iteration, rank, device)]

    def whole(tensors: dict[str, Tensor]) -> list[Shard]:
        return copies([Shard(name, tuple(t.shape), (0,) * t.dim(), t) for name, t in tensors.items()])

    loss, gradients = oracle.backward(batches(0))
    outcome = Outcome({"loss": loss}, {"gradient": whole(gradients)})
    for iteration in range(1, case.steps + 1):
        for name, value in oracle.step(batches(iteration), LR, DECOUPLED_LR, WEIGHT_DECAY).items():
            outcome.numbers[f"{name} of step {iteration}"] = value
    if case.steps:
        outcome.numbers["validation loss"] = oracle.backward(batches(0))[0]
        outcome.shards["weight"] = whole(oracle.weights)
    return outcome


def errors(actual: Outcome, expected: Outcome) -> dict[str, float]:
    """Each number's relative error, and each tensor's largest error over its largest entry. NaN becomes infinity."""
    found = {name: abs(actual.numbers[name] - value) / (abs(value) or 1) for name, value in expected.numbers.items()}
    found = {name: math.inf if math.isnan(error) else error for name, error in found.items()}
    for kind, wholes in expected.shards.items():
        tensors = {whole.name: whole.tensor for whole in wholes}
        scales = {name: tensor.abs().max().item() for name, tensor in tensors.items()}
        smallest = SMALLEST_SCALE * max(scales.values())
        for shard in actual.shards[kind]:
            difference = (shard.tensor - tensors[shard.name][shard.index]).abs().nan_to_num(math.inf, math.inf)
            key = f"{kind} of {shard.name}"
            found[key] = max(found.get(key, 0), difference.max().item() / max(scales[shard.name], smallest))
    return found
