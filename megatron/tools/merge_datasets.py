"""Joins every .bin/.idx pair in a folder, in the order of their names, into one pair."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from megatron.atomic import tidy_on_termination
from megatron.config import parse_sections
from megatron.config.flag import flag
from megatron.data.indexed import TokenFile
from megatron.errors import UserError, explaining
from megatron.preprocess.writer import writing

PART_NAME = re.compile(r"part-(\d+)-of-(\d+)")


@dataclass(frozen=True, kw_only=True)
class MergeFlags:
    """Merging"""

    input: str = flag(help="Folder that holds the pairs.")
    output_prefix: str = flag(help="Writes PREFIX.bin and PREFIX.idx.")
    multimodal: bool = flag(False, "Keep each sequence's mode, which every input must have.")


def part_name(part: int, parts: int) -> str:
    return f"part-{part:05d}-of-{parts:05d}"


def print_counts(prefix: str) -> None:
    file = TokenFile(prefix)
    print(f"{prefix}: {file.documents:,} documents, {file.start(len(file)):,} tokens")


def merge(prefixes: Sequence[str], output: str, *, modes: bool = False, piles: int = 1) -> None:
    """Joins token files into one.

    With `piles`, documents are dealt to that many piles in turn, and the piles joined: Megatron's --partitions.
    """
    dtype = TokenFile(prefixes[0]).dtype
    # One input is open at a time, since a folder may hold more than a process can open.
    for file in map(TokenFile, prefixes):
        if file.dtype != dtype:
            raise UserError(
                f"{file.prefix} holds {file.dtype} tokens and {prefixes[0]} holds {dtype}, so their tokenizers differ. "
                "Merge only files of one tokenizer."
            )
        if modes and file.modes is None:
            raise UserError(f"{file.prefix}.idx has no modes. Drop --multimodal, or move that pair away.")
        file.verify()
    with (
        writing([output], dtype) as (writer,),
        tqdm(total=piles * len(prefixes), desc="Merging", unit=" files", delay=2, mininterval=2) as bar,
    ):
        for pile in range(piles):
            earlier = 0
            for file in map(TokenFile, prefixes):
                writer.copy(file, range((pile - earlier) % piles, file.documents, piles), modes)
                earlier += file.documents
                bar.update()


def _prefixes(folder: str, output: str) -> list[str]:
    with explaining(f"Cannot list --input {folder}", "It must be a folder of pairs."):
        names = {entry.name for entry in os.scandir(folder) if not entry.is_dir() and not entry.name.startswith(".")}
    stems = sorted({name[:-4] for name in names if name.lower().endswith((".bin", ".idx"))})
    # An earlier output in the same folder would otherwise be merged into itself.
    if any(Path(folder, stem).resolve() == Path(output).resolve() for stem in stems):
        raise UserError(f"--output-prefix {output} is one of the pairs in {folder}. Write to another folder.")
    if not stems:
        raise UserError(
            f"--input {folder} holds no .bin and .idx files. Name the folder that preprocess_data.py wrote to."
        )
    for name in (stem + extension for stem in stems for extension in (".bin", ".idx")):
        if name not in names:
            raise UserError(
                f"{Path(folder, name)} is missing, so its partner cannot be read. Restore it, or move that away."
            )
    totals = {int(match[2]) for match in map(PART_NAME.fullmatch, stems) if match}
    if len(totals) > 1:
        raise UserError(f"{folder} holds parts of jobs with --num-parts {sorted(totals)}. Remove all but one job's.")
    for total in totals:
        if missing := [part for part in range(total) if f"{part_name(part, total)}.idx" not in names]:
            raise UserError(
                f"{folder} lacks {len(missing)} of {total} parts. Run preprocess_data.py --part {missing[0]}."
            )
    return [os.path.join(folder, stem) for stem in stems]


def main(argv: Sequence[str] | None = None) -> None:
    (flags,) = parse_sections(argv, MergeFlags, about=__doc__, abbreviations=True)
    with tidy_on_termination():
        merge(_prefixes(flags.input, flags.output_prefix), flags.output_prefix, modes=flags.multimodal)
    print_counts(flags.output_prefix)
