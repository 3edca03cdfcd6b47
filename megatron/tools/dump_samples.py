"""Shows the samples that a run reads. It takes the run's whole command line, or just its data, batch and length flags.

By default it prints a part's samples in order, one JSON array of seq_length + 1 ids a line. With --iteration it prints
that training batch as text, with the dataset and the documents that each sample comes from.

With --sft, a line is a pack's tokens, labels and cu_seqlens, and --iteration shows the trained text between ⟦ and ⟧.
"""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, TypeVar

from megatron.config import parse_sections
from megatron.config.data import ChatConfig, DataConfig, TokenizerConfig
from megatron.config.flag import flag
from megatron.config.run import RunConfig
from megatron.data.sampler import Sampler
from megatron.data.samples import Sample
from megatron.data.sources import PARTS, Part
from megatron.data.splits import DataSplits, Resume, Samples
from megatron.data.tokenizers import Tokenizer, build_tokenizer
from megatron.errors import UserError
from megatron.spec.timetable import Timetable

if TYPE_CHECKING:  # it imports PyTorch
    from megatron.conversations.chat import Chat

T = TypeVar("T")
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey these


@dataclass(frozen=True, kw_only=True)
class DumpFlags:
    """What to show"""

    part: Part = flag("train", "Which part's samples.")
    count: int | None = flag(None, "How many samples. Default: all that the run uses.", least=0)
    iteration: int | None = flag(None, "Show this training iteration's batch as text, counted from 1.", least=1)
    validation_set: str | None = flag(None, "Which of --multiple-validation-sets.")
    data_parallel_size: int = flag(1, "The run's. It decides each sample's rank, and a cyclic order.", least=1)
    seq_length: int = flag(help="Tokens in a sample.", least=1)
    load: str | None = flag(None, "The run's checkpoints, for a run whose data or batch size changed on a resume.")
    pretrained_checkpoint: str | None = flag(None, "With --sft, it gives the tokenizer unless flags name one.")
    ckpt_step: int | None = flag(None, "Use this checkpoint, not the newest.", least=0)
    finetune: bool = flag(False, "The run took only weights from --load.")
    allow_data_change: bool = flag(False, "The run went on in a new sample order.")
    extend_context: bool = flag(False, "The run went on at another --seq-length.")

    def problems(self) -> list[str]:
        if self.iteration is not None and (self.part != "train" or self.count is not None):
            return ["--iteration shows one whole training batch; drop --part and --count."]
        return []


def _checkpoint(flags: DumpFlags) -> tuple[dict[str, Any] | None, int, int]:
    """The data record, iteration and consumed samples that the run resumes with."""
    if flags.load is None or flags.finetune:
        return None, 0, 0
    from megatron.checkpoint import open_checkpoint
    from megatron.job.longer_context import recounted

    source = open_checkpoint(flags.load, flags.ckpt_step, hub=False)
    if source is None or source.progress is None:
        print(f"--load {flags.load} has no run to resume; this is a new run's order.", file=sys.stderr)
        return None, 0, 0
    progress = recounted(source, flags.seq_length) if flags.extend_context else source.progress
    return source.data, progress["iteration"], progress["consumed_train_samples"]


def _consumed_before(wanted: int, timetable: Timetable, iteration: int, consumed: int) -> int:
    if wanted > (last := timetable.last_iteration(iteration, consumed)):
        raise UserError(f"--iteration {wanted} is past the run's last, {last}.")
    if timetable.consumed_after(iteration) == consumed:
        return timetable.consumed_after(wanted - 1)
    if wanted <= iteration:
        raise UserError(
            f"The run had other batch sizes before iteration {iteration}. "
            f"Pass --ckpt-step with a checkpoint before iteration {wanted}, and the flags of that time."
        )
    for _ in range(wanted - 1 - iteration):
        consumed += timetable.batch_size(consumed)
    return consumed


def _as_text(sample: Sample, tokenizer: Tokenizer) -> Iterator[str]:
    at = 0
    for excerpt in sample.excerpts:
        ids = sample.ids[at : at + excerpt.count].tolist()
        at += excerpt.count
        if sample.file is not None:
            yield (
                f"--- document {sample.file.document_of(excerpt.sequence)} (sequence {excerpt.sequence}), tokens "
                f"{excerpt.offset} to {excerpt.offset + excerpt.count} of {sample.file.lengths[excerpt.sequence]}"
            )
        if strays := [token for token in ids if not 0 <= token < tokenizer.size]:
            yield f"--- {len(strays)} ids outside the tokenizer, such as {strays[0]}, are not shown"
        yield _printable(tokenizer.decode(ids))


def _printable(text: str) -> str:
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _show_batch(samples: Samples, sampler: Sampler, consumed: int, size: int, words: Tokenizer) -> None:
    if consumed < samples.plan.start:
        raise UserError("That iteration is from before the data changed. Pass an earlier --ckpt-step, and its flags.")
    if (consumed + size if sampler.kind == "single" else sampler.micro_batch * sampler.dp_size) > len(samples):
        raise UserError(f"The training data has only {len(samples):,} samples, so no run reaches that iteration.")
    by_rank = [sampler.micro_batches(consumed, size, rank) for rank in range(sampler.dp_size)]
    for round_of_batches in zip(*by_rank):
        for rank, indices in enumerate(round_of_batches):
            for index in indices:
                sample = samples[index]
                origin = "mock data" if sample.file is None else f"sample {sample.number} of {sample.file.prefix}"
                where = f" on data-parallel rank {rank}" if sampler.dp_size > 1 else ""
                print(f"=== sample {index}{where}: {origin}", *_as_text(sample, words), sep="\n")


def _chat_of(flags: DumpFlags, chat: ChatConfig, config: TokenizerConfig, date: str) -> "Chat":
    from megatron.checkpoint import open_checkpoint
    from megatron.conversations.chat import Chat, ChatSettings

    if config == TokenizerConfig():
        sources = (open_checkpoint(name) for name in (flags.pretrained_checkpoint, flags.load) if name)
        if (source := next(filter(None, sources), None)) is None:
            raise UserError(
                "--sft needs a tokenizer. Give --pretrained-checkpoint or --load a checkpoint that has one."
            )
        config = source.tokenizer
    tokenizer = build_tokenizer(config)
    return Chat(ChatSettings.of(chat, config, tokenizer, date), tokenizer)


def _dump_conversations(
    flags: DumpFlags, chat_flags: ChatConfig, data: DataConfig, tokenizer: TokenizerConfig, timetable: Timetable
) -> None:
    from megatron.conversations.parts import Conversations, date_of_run

    saved, iteration, consumed = _checkpoint(flags)
    chat = _chat_of(flags, chat_flags, tokenizer, date_of_run(saved))
    progress = {"iteration": iteration, "consumed_train_samples": consumed}
    conversations = Conversations(chat, chat_flags, data, timetable, progress)
    print(*conversations.notices, sep="\n", file=sys.stderr)
    samples, timetable = _chosen(conversations.sets[flags.part], flags), replace(timetable, run=conversations.run)
    if flags.iteration is None:
        for index in range(len(samples))[: flags.count]:
            print(json.dumps({key: values.tolist() for key, values in samples[index].items()}))
        return
    first = _consumed_before(flags.iteration, timetable, iteration, consumed)
    for index in range(first, first + timetable.batch_size(first)):
        print(f"=== sample {index}")
        for example in samples.examples(index):
            print(_printable(f"--- conversation {example.number + 1} of {example.dataset}, {len(example.ids)} tokens"))
            stretches = groupby(zip(example.ids, example.trained), key=lambda token: token[1])
            texts = [(chat.tokenizer.decode([token for token, _ in each]), trained) for trained, each in stretches]
            print(_printable("".join(f"⟦{text}⟧" if trained else text for text, trained in texts)))


def _chosen(sets: dict[str, T], flags: DumpFlags) -> T:
    if not sets:
        raise UserError(f"This run reads no {flags.part} samples. Check --split, the data paths and --eval-iters.")
    if (samples := sets.get(flags.validation_set or "")) is None:
        if "" in sets:
            raise UserError("--validation-set needs --part valid and --multiple-validation-sets.")
        raise UserError(f"Pass --validation-set with one of: {', '.join(sets)}.")
    return samples


def main(argv: Sequence[str] | None = None) -> None:
    argv = ["--micro-batch-size", "1", *(sys.argv[1:] if argv is None else argv)]
    sections = (DumpFlags, ChatConfig, DataConfig, TokenizerConfig, RunConfig)
    flags, chat, data, tokenizer_config, run = parse_sections(argv, *sections, about=__doc__, trainer_flags=True)
    dp_size = flags.data_parallel_size
    if problems := run.batch_problems(dp_size):
        raise UserError(problems[0])
    timetable = Timetable(run, flags.seq_length, dp_size)
    if chat.sft:
        _dump_conversations(flags, chat, data, tokenizer_config, timetable)
        return
    tokenizer = build_tokenizer(tokenizer_config) if data.mock_data or flags.iteration else None
    request = timetable.requested[PARTS.index(flags.part)]
    saved, iteration, consumed = _checkpoint(flags) if flags.part == "train" else (None, 0, 0)
    splits = DataSplits(data, run, flags.seq_length, tokenizer, dp_size)
    reach = timetable.reach({"iteration": iteration, "consumed_train_samples": consumed}) if consumed else 0
    whole = run.full_validation and flags.part != "train"
    sets = splits.build(flags.part, request, Resume(saved, flags.allow_data_change, reach, flags.extend_context), whole)
    for notice in splits.notices:
        print(notice, file=sys.stderr)
    samples = _chosen(sets, flags)

    if flags.iteration is not None:
        assert tokenizer is not None
        consumed = _consumed_before(flags.iteration, timetable, iteration, consumed)
        sampler = Sampler(data.dataloader_type, len(samples), run.micro_batch_size, dp_size)
        _show_batch(samples, sampler, consumed, timetable.batch_size(consumed), tokenizer)
        return
    start = samples.plan.start
    stop = (len(samples) if whole else max(request, reach)) if flags.count is None else start + flags.count
    if start:
        print(f"The data changed at sample {start:,}; these are the samples from there on.", file=sys.stderr)
    if stop > len(samples):
        print(f"The {flags.part} part has only {len(samples):,} samples.", file=sys.stderr)
    for index in range(start, min(stop, len(samples))):
        print(json.dumps(samples[index].ids.tolist()))
