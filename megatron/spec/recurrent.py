"""What the sublayers have in common that carry a state of a fixed size along the sequence.

Each projects its input, convolves some of the channels over the last few tokens, mixes tokens within each head, gates
the result and projects it back. TP and CP cut the heads, as they do attention's, so the traffic has the same form. A
sequence slice passes on the convolution's last inputs and each head's state, neither of which grows with the length.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import ClassVar

from domino.slices import share
from megatron.config import Config
from megatron.config.layout import kv_heads_of
from megatron.spec.sublayers import AffineSpec, NormSpec, Sublayer
from megatron.spec.weights import Cut, Stack, Weight
from megatron.spec.work import SHUFFLE, Kernel, Work
from megatron.spec.workload import Workload

CHUNK = 64  # tokens that are mixed by matmuls at once; only the state is passed from chunk to chunk
# Tokens of a row that a CPU mixes at once. Larger temporaries would miss its caches, and the system would map and clear
# new pages for each of them.
CPU_BLOCK = 1024

# Passes are counted in the code, and include the second forward of whatever backward computes again.
CONVOLUTION = Kernel(110, 70, 7)
GATED_NORM = Kernel(70, 45, 8)
LIBRARY_SCAN = Kernel(8, 250)  # over the inputs and the chunks' states
CHUNKED_SCAN = Kernel(14, 330)  # over the same, in fp32
CHUNK_OPERATORS = 18  # for each chunk of the scan in PyTorch

Channels = dict[str, Cut]  # matrices of the projection, by name. A cut's block is the rows for a head, or a group.


@dataclass(frozen=True)
class Uniform:
    """The quantile function of initial values that are spread evenly, and then pass through `then`."""

    low: float
    high: float
    then: Callable[[float], float] = float

    def __call__(self, share: float) -> float:
        return self.then(self.low + share * (self.high - self.low))


@dataclass(frozen=True)
class RecurrentSpec(Sublayer):
    hidden: int
    heads: int
    width: int  # of a head's output
    taps: int  # tokens that the convolution reads
    stds: tuple[float, float]  # of the matrices in and out

    filter_bias: ClassVar[bool] = False

    @property
    def inner_width(self) -> int:
        return self.heads * self.width

    def projected(self) -> list[Channels]:
        """Returns the matmuls of the input: what the convolution reads, anything else for the heads, and the gate."""
        raise NotImplementedError

    def reruns_gate(self, config: Config) -> bool:
        """Says whether backward makes the last matmul's input again from the heads' outputs and the gate."""
        return False

    def filtered(self) -> Channels:
        """Returns the convolution's channels."""
        return self.projected()[0]

    def rows(self, cut: Cut) -> int:
        return self.heads // cut.readers * cut.block

    def projections(self) -> list[AffineSpec]:
        def stacked(channels: Channels) -> AffineSpec:
            shapes = {stem: (self.rows(cut), self.hidden) for stem, cut in channels.items()}
            whole = f"{self.name}.in"  # Megatron holds them all as one matrix
            return self.linear(
                shapes, False, [*channels.values()], std=self.stds[0], zero_class="attention", part_of=whole
            )

        return [stacked(channels) for channels in self.projected()]

    def filters(self) -> AffineSpec:
        """Returns the convolution's weights, whose last tap meets the current token. They start as PyTorch's do."""
        spread = Uniform(-(self.taps**-0.5), self.taps**-0.5)
        weights, biases = [], []
        for stem, cut in self.filtered().items():
            name, rows = f"{self.name}.conv_{stem}", self.rows(cut)
            weights.append(self.small(f"{name}.weight", (rows, 1, self.taps), cut, spread))
            biases.append(self.small(f"{name}.bias", (rows,), cut, spread))
        return AffineSpec(tuple(weights), tuple(biases) if self.filter_bias else ())

    def small(self, name: str, shape: tuple[int, ...], cut: Cut, start: Uniform | float) -> Weight:
        """Returns a weight that no matmul reads."""
        quantile, fill = (start, 0.0) if isinstance(start, Uniform) else (None, start)
        return Weight(
            name,
            shape,
            layer=self.layer,
            role="filter" if len(shape) > 1 else "bias",
            fill=fill,
            quantile=quantile,
            cut=cut,
            zero_class="attention",
        )

    def output(self) -> AffineSpec:
        shapes = {"out": (self.hidden, self.inner_width)}
        return self.linear(shapes, False, Cut(1, self.width), std=self.stds[1], zero_class="attention")

    def parameters(self) -> list[Stack]:
        return [stack for affine in (*self.projections(), self.filters(), self.output()) for stack in affine]

    def flops(self, length: int, causal: bool) -> float:
        return super().flops(length, causal) + 6 * self.taps * sum(map(self.rows, self.filtered().values()))

    def sent(self, workload: Workload) -> Counter[str]:
        """The gate stays with its tokens."""
        inputs = sum(
            self.columns(each, heads) for each in self.projected()[:-1] for heads in self._by_cp_rank(workload)
        )
        return Counter(CP=inputs + workload.part(self.heads) * self.width)

    def add_work(self, work: Work) -> None:
        workload = work.workload
        work.run(CONVOLUTION, self.mixing(self.filtered(), workload) * workload.column)
        if workload.layout.cp > 1:
            work.run(SHUFFLE, self.sent(workload)["CP"] * workload.column)

    def columns(self, channels: Channels, heads: range) -> int:
        """Returns how many of these channels some heads read."""
        return sum(len(kv_heads_of(heads, cut.readers)) * cut.block for cut in channels.values())

    def mixing(self, channels: Channels, workload: Workload) -> int:
        """Returns the size of these channels on the fullest CP rank, in columns of that rank's own tokens."""
        return self.columns(channels, self._by_cp_rank(workload)[0]) * workload.layout.cp

    def _by_cp_rank(self, workload: Workload) -> list[range]:
        own = share(self.heads, workload.layout.tp, workload.tp_rank)
        parts = (share(len(own), workload.layout.cp, rank) for rank in range(workload.layout.cp))
        return [own[part.start : part.stop] for part in parts]


@dataclass(frozen=True)
class ScanSpec(RecurrentSpec):
    """Each head has a state of [key width, width], which decays, takes in keys and values, and answers queries."""

    key_heads: int  # each serves as many consecutive heads
    key_width: int
    norm: NormSpec  # of the output, with the gate

    # Numbers that backward holds for each token and head, as multiples of: a key, a value, a row of a chunk's scores,
    # and a token's share of its chunk's state. They are in the job's type with fla-core, and in fp32 without.
    library_temporaries: ClassVar[tuple[float, ...]]
    chunked_temporaries: ClassVar[tuple[float, ...]]

    @property
    def per_key(self) -> int:
        return self.heads // self.key_heads

    def head_numbers(self) -> Stack:
        """Returns the weights that have one number for each head."""
        raise NotImplementedError

    def per_head(self, stem: str, start: Uniform | float) -> Weight:
        return self.small(f"{self.name}.{stem}.weight", (self.heads,), Cut(0), start)

    def decay_rates(self) -> Weight:
        return self.per_head("a_log", Uniform(1, 16, math.log))

    def parameters(self) -> list[Stack]:
        return [*super().parameters(), self.head_numbers(), *self.norm.parameters()]

    def stored(self, workload: Workload) -> float:
        """Each step keeps only its inputs, from which backward computes it again."""
        *mixed, _ = self.projected()
        inputs = sum(self.mixing(channels, workload) for channels in (*mixed, self.filtered()))
        state = self._head_tokens(workload) / workload.config.model.seq_length * self.key_width * self.width
        parts = self._blocks(workload) * (workload.slices if workload.splits_sequence else 1)
        states = state * workload.wide_element * (parts - 1)
        return (
            inputs * workload.column
            + workload.part(self.heads) * self.width * (2 * workload.column + workload.operand_column)
            + states
        )

    def working(self, workload: Workload) -> float:
        counts = self.library_temporaries if has_library(workload) else self.chunked_temporaries
        element = workload.element if has_library(workload) else workload.wide_element
        numbers = sum(count * size for count, size in zip(counts, self._sizes()))
        tokens = self._head_tokens(workload) / workload.slices
        return numbers * element * tokens / self._blocks(workload)

    def add_work(self, work: Work) -> None:
        super().add_work(work)
        workload, numbers = work.workload, sum(self._sizes()) * self._head_tokens(work.workload)
        work.run(GATED_NORM, workload.part(self.heads) * self.width * workload.column)
        work.attention = 6 * CHUNK * 2 * numbers
        if has_library(workload):
            work.run(LIBRARY_SCAN, numbers * workload.element)
        else:
            work.run(CHUNKED_SCAN, numbers * workload.wide_element)
            chunks = workload.config.model.seq_length / CHUNK
            work.operators += CHUNK_OPERATORS * chunks * (1 if workload.splits_sequence else workload.slices)

    @staticmethod
    def _blocks(workload: Workload) -> int:
        """Returns the number of blocks in which a slice's rows are mixed."""
        length = workload.config.model.seq_length / (workload.slices if workload.splits_sequence else 1)
        return 1 if workload.gpu else math.ceil(length / CPU_BLOCK)

    def _sizes(self) -> tuple[float, ...]:
        return self.key_width, self.width, CHUNK, self.key_width * self.width / CHUNK

    def _head_tokens(self, workload: Workload) -> int:
        return self.mixing({"heads": Cut(0)}, workload) * workload.tokens


def library_obstacle(config: Config) -> str | None:
    """Says why a job on GPUs does not try fla-core's scans."""
    compute = config.compute
    found = {
        "--fused-kernels is off": compute.fused_kernels == "off",
        "fla-core's kernels need --bf16 or --fp16": not (compute.bf16 or compute.fp16),
        "fla-core chooses its kernels by timing them, which --deterministic-mode rules out": compute.deterministic_mode,
        "fla-core is not installed (pip install fla-core)": not _is_installed(),
    }
    return next((reason for reason, applies in found.items() if applies), None)


def has_library(workload: Workload) -> bool:
    return workload.gpu and library_obstacle(workload.config) is None


@cache
def _is_installed() -> bool:
    return find_spec("fla") is not None
