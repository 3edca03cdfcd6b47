"""What a device and its host do for one micro-batch, forward and backward, read off the spec.

Matmuls are the weights that the rank holds, and each sublayer adds what lies between its own (megatron/spec/work.py).
"""

from megatron.config import Config
from megatron.config.layout import Layout
from megatron.planner.rank import RankPlan
from megatron.planner.state import placed
from megatron.spec.adapters import is_target
from megatron.spec.experts import MoeSpec
from megatron.spec.model import Branch, EmbeddingSpec, HeadSpec, LayerSpec, PredictionSpec, Unit
from megatron.spec.work import BIAS, DROPOUT, LOOKUP, LOSS, NORM, Kernel, Work
from megatron.spec.workload import Workload

CODEC = Kernel(24, 30, 3)  # to 8 bits and back


def work_of(part: Branch | Unit, workload: Workload) -> Work:
    """Returns a part's work. For a layer, that is only what lies outside its branches."""
    work = Work(workload)
    if isinstance(part, EmbeddingSpec):
        work.run(LOOKUP, part.words.shape[1] * workload.column, times=len(part.parameters()))
    elif isinstance(part, HeadSpec):
        _head(part, work)
    elif isinstance(part, PredictionSpec):
        hidden = part.join.shape[0]
        work.run(LOOKUP, hidden * workload.column)
        work.run(NORM, workload.stream, times=2)
        work.multiply(hidden, workload.part(2 * hidden), workload.tokens, fp8=False)
        _head(part.head, work)
    elif isinstance(part, Branch):
        _branch(part, work)
    return work


def operators_of(config: Config) -> float:
    """Counts the operators of a micro-batch on one rank. The self-check divides the host's time by this."""
    (rank,) = RankPlan.all_of(config, Layout.of(config, 1))
    branches = [branch for unit in rank.order if isinstance(unit, LayerSpec) for branch in unit.branches]
    parts: list[Branch | Unit] = [*rank.order, *branches]
    return sum(work_of(part, rank.workload).operators for part in parts)


def _head(head: HeadSpec, work: Work) -> None:
    workload, (words, hidden) = work.workload, head.words.shape
    again = 4 / 3 if head.chunk(workload) else 1  # chunks of logits are computed again in backward
    work.run(NORM, workload.stream)
    work.multiply(workload.part(words), hidden, again * workload.tokens, fp8=False)
    work.run(LOSS, workload.part(words) * workload.tokens * workload.wide_element, times=again)


def _branch(branch: Branch, work: Work) -> None:
    workload, sublayer = work.workload, branch.sublayer
    whole_rows = workload.sharding == "hidden"
    norms = 1.0 if branch.after else 0.0
    if branch.before:
        norms += 1.4 if workload.redoes_norms else 1  # such a norm is apart from its sum, too
    work.run(NORM, workload.stream / (workload.stream_share if whole_rows else 1), times=norms)
    work.run(DROPOUT, workload.stream, times=bool(workload.dropout_mask))

    fp8, tokens = bool(workload.config.compute.fp8_format), sublayer.tokens(workload)
    for stack in placed(branch, workload.layout, workload.tp_rank):
        if stack and stack[0].role == "matrix" and not stack[0].expert:
            work.multiply(sum(len(each.rows) for each in stack), stack[0].width, tokens, fp8=fp8)
        elif stack and stack[0].role == "bias" and not stack[0].expert:
            work.run(BIAS, sum(len(each.rows) for each in stack) * tokens * workload.element)
        for matrix in (each for each in stack if is_target(each, workload.config.lora)):
            met = sublayer.expert_tokens(workload) if matrix.expert and isinstance(sublayer, MoeSpec) else tokens
            work.adapt(len(matrix.rows), matrix.width, met)
    sublayer.add_work(work)
