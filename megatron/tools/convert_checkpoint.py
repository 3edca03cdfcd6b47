"""Converts a checkpoint of ours, Megatron's or Hugging Face's, one tensor at a time, on one CPU.

    python tools/convert_checkpoint.py --load SRC --save DST --to hf|megatron|native|peft
    python tools/convert_checkpoint.py --average SRC SRC... --save DST [--to hf|megatron|native]

Of a run with LoRA, --to peft writes the adapters. The other formats get them merged into the weights.
Training needs no conversion: its --load reads all of these. The tokenizer is the checkpoint's, unless flags name one.
"""

import re
import shlex
import sys
import uuid
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from megatron.atomic import filling, is_vacant, tidy_on_termination, write_durably
from megatron.checkpoint import Source, folder, hf, native, tokenizer_files
from megatron.checkpoint.average import average
from megatron.checkpoint.files import DTYPES
from megatron.checkpoint.hf import peft
from megatron.checkpoint.hf.config import config_from_flags
from megatron.checkpoint.megatron_lm import export
from megatron.checkpoint.opening import naming_last_good, open_existing
from megatron.config import parse_sections
from megatron.config.data import TokenizerConfig
from megatron.config.flag import flag
from megatron.data.tokenizers import Tokenizer, build_tokenizer
from megatron.errors import UserError, explaining

WEIGHT_TYPES = {None: None, "fp32": DTYPES["F32"], "bf16": DTYPES["BF16"], "fp16": DTYPES["F16"]}
MEGATRON_FLAGS = "megatron_flags.txt"


@dataclass(frozen=True, kw_only=True)
class ConvertFlags:
    """Conversion"""

    load: str | None = flag(
        None, "A run's folder, one checkpoint, a Hugging Face folder, or hf://OWNER/NAME.", never_empty=True
    )
    average: tuple[str, ...] = flag((), "In place of --load: take the mean of these checkpoints' weights, in fp32.")
    save: str = flag(help="A new or empty folder.")
    to: Literal["hf", "megatron", "native", "peft"] | None = flag(
        None, "The format to write. Default with --average: native."
    )
    ckpt_step: int | None = flag(None, "Convert this iteration, not the newest.", least=0)
    dtype: Literal["fp32", "bf16", "fp16"] | None = flag(
        None, "With --to hf, megatron or peft: the weights' type. Default: as stored."
    )
    lora_base: str | None = flag(None, "Where the adapters' base is, if not where they say.", never_empty=True)
    allow_recipe_change: bool = flag(False, "Take a checkpoint of a Recipe's own block for the stock model.")
    allow_tokenizer_change: bool = flag(False, "Write a tokenizer that may give other ids than training did.")

    def problems(self) -> list[str]:
        found = []
        if self.load and self.average:
            found.append("--load and --average both name what to read; list every checkpoint after --average.")
        elif not self.load and not self.average:
            found.append("Missing --load, or --average.")
        elif len(self.average) == 1:
            found.append("--average needs two or more checkpoints, such as RUN/iter_0001000 RUN/iter_0002000.")
        if not self.average and not self.to:
            found.append("Missing --to.")
        elif self.average and self.to == "peft":
            found.append("--average merges adapters into the weights, so it leaves none for --to peft. Use --to hf.")
        elif self.dtype and self.to in (None, "native"):
            found.append("--dtype is for --to hf, megatron or peft: our format keeps every bit.")
        return found


def main(argv: Sequence[str] | None = None) -> None:
    flags, named = parse_sections(argv, ConvertFlags, TokenizerConfig, about=__doc__)
    target = Path(flags.save)
    with explaining(f"Cannot use --save {target}", "Choose another folder."):
        taken = not is_vacant(target)
    if taken:
        raise UserError(f"--save {target} exists and is not an empty folder. Choose another; nothing is overwritten.")
    inputs = [open_existing(name, flags.ckpt_step, "--average", flags.lora_base).merged() for name in flags.average]
    source = average(inputs) if inputs else open_existing(flags.load, flags.ckpt_step, base=flags.lora_base)
    if flags.to != "peft":
        source = source.merged()
    elif source.own_block:
        raise UserError(
            f"{source.path} was trained with the block {source.own_block}, which PEFT lacks. Use --to native."
        )
    if flags.to in ("hf", "megatron") or (flags.allow_recipe_change and flags.to != "peft"):
        source = source.as_stock(flags.allow_recipe_change)
    if flags.to == "hf":
        config_from_flags(source.model, source.moe)  # refuses before any work is done
    elif flags.to == "megatron":
        export.check_exportable(source)
    for notice in source.notices:
        print(notice, file=sys.stderr)
    tokenizer, built = _tokenizer(source, named, flags.allow_tokenizer_change)
    reading = nullcontext() if inputs else naming_last_good(source.path)
    with (
        explaining(f"Cannot write --save {target}"),
        reading,
        tidy_on_termination(),
        filling(target.resolve(), last=(folder.TRACKER, hf.CONFIG, peft.CONFIG)) as draft,
    ):
        source.check_shapes()
        if flags.to == "hf":
            dtype = WEIGHT_TYPES[flags.dtype]
            for warning in hf.export_hf(source, draft, dtype, tokenizer, built, flags.allow_tokenizer_change):
                print(f"warning: {warning}", file=sys.stderr)
        elif flags.to == "peft":
            for warning in peft.write_peft(source, draft, WEIGHT_TYPES[flags.dtype]):
                print(f"warning: {warning}", file=sys.stderr)
            tokenizer_files.write(draft, tokenizer_files.collect(tokenizer))
        elif flags.to == "megatron":
            _to_megatron(source, draft, flags, tokenizer)
        else:
            _to_native(source, draft, tokenizer)
    names = ", ".join(str(each.path) for each in inputs)
    print(f"averaged {names} to {target}" if inputs else f"converted {source.path} to {target}")
    if flags.to == "megatron":
        print(f"give Megatron --load {target} and the flags in {target / MEGATRON_FLAGS}")


def _tokenizer(source: Source, named: TokenizerConfig, may_change: bool) -> tuple[TokenizerConfig, Tokenizer | None]:
    """Returns the tokenizer's flags, and the tokenizer. Only one that the flags name must be there."""
    config = source.tokenizer if named == TokenizerConfig() else named
    try:
        built = build_tokenizer(config)
    except UserError as error:
        if config is named:
            raise
        print(f"warning: the checkpoint's tokenizer is not here, so none is written: {error}", file=sys.stderr)
        return config, None
    if built.size > source.model.vocab_size:
        raise UserError(
            f"The tokenizer has {built.size} tokens and {source.path} has {source.model.vocab_size} embedding rows. "
            "Name the tokenizer that the model was trained with."
        )
    own = tokenizer_files.available(source.tokenizer) if config is named and not may_change else None
    if own and (change := own.first_change(built, specials=False)):
        raise UserError(
            f"The tokenizer is not the one that {source.path} was trained with: {change}. Drop the tokenizer's flags "
            "to write its own, or pass --allow-tokenizer-change."
        )
    return config, built


def _to_megatron(source: Source, draft: Path, flags: ConvertFlags, tokenizer: TokenizerConfig) -> None:
    checkpoint = _tracked_folder(source, draft)
    copies = checkpoint / tokenizer_files.FOLDER
    tokenizer_files.write(copies, tokenizer_files.collect(tokenizer))
    moved = tokenizer_files.relocated(asdict(tokenizer), copies).items()
    final = str(Path(flags.save).resolve())
    paths: dict[str, Any] = {name: value.replace(str(draft), final) for name, value in moved if isinstance(value, str)}
    tokenizer = replace(tokenizer, **paths)
    export.write_torch_dist(source, checkpoint, WEIGHT_TYPES[flags.dtype], tokenizer)
    _write_flags(draft / MEGATRON_FLAGS, export.loading_flags(source, tokenizer))
    if source.progress:
        print("warning: the optimizer is left behind, so Megatron starts it and the schedule anew", file=sys.stderr)
    if start := (source.data or {}).get("plan", {}).get("start"):
        print(
            f"warning: this run's data changed at sample {start:,}. Megatron goes on at the same sample count in its "
            "own order, which may repeat or skip data",
            file=sys.stderr,
        )


def _write_flags(path: Path, words: Sequence[str]) -> None:
    """Writes one flag a line, for `xargs`. Only the words that need it are quoted, so `$(cat)` works without those."""
    quoted = {word: shlex.quote(word) for word in words if re.search(r"[\s'\"\\]", word)}
    text = "".join(("\n" if word.startswith("--") else " ") + quoted.get(word, word) for word in words)
    write_durably(path, f"{text.lstrip()}\n".encode())
    if quoted:
        print(f"a path in {path.name} has a space or a quote, so pass that file with `xargs -a`", file=sys.stderr)


def _tracked_folder(source: Source, draft: Path) -> Path:
    """Makes the checkpoint's own folder, and the tracker that names it."""
    iteration = source.progress["iteration"] if source.progress else None
    checkpoint = draft / (folder.RELEASE if iteration is None else folder.name_of(iteration))
    checkpoint.mkdir()
    write_durably(draft / folder.TRACKER, str(folder.RELEASE if iteration is None else iteration).encode())
    return checkpoint


def _to_native(source: Source, draft: Path, tokenizer: TokenizerConfig) -> None:
    checkpoint = _tracked_folder(source, draft)
    settings, warnings = tokenizer_files.model_settings(source, tokenizer)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    flags = source.flags | asdict(source.model) | asdict(source.moe) | asdict(tokenizer)
    if source.tokenizer_name and tokenizer == source.tokenizer:  # so that a resume under that name finds the copy
        flags["tokenizer_model"] = source.tokenizer_name
    description = native.Description(
        run_id=source.run_id or uuid.uuid4().hex,
        flags=flags,
        progress=source.progress,
        counters=source.counters,
        data=source.data,
        tokenizer=tokenizer_files.collect(tokenizer) | settings,
    )
    written = native.write_rank(checkpoint, 0, native.pieces_of_stored(source.refusing_non_finite().tensors))
    native.write_manifest(checkpoint, [written], description)
