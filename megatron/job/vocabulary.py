"""A run's tokenizer beside its checkpoint's: which files to read, whether they match, and which tokens are new."""

import os
from contextlib import suppress
from dataclasses import replace

from megatron.checkpoint.hf.tokenizer import SAMPLES
from megatron.checkpoint.opening import naming_last_good
from megatron.checkpoint.tokenizer_files import available, named_size
from megatron.config.data import TokenizerConfig
from megatron.config.flag import quoted
from megatron.data.tokenizers import Tokenizer
from megatron.errors import UserError
from megatron.job.origin import Origin


def tokenizer_flags(origin: Origin) -> TokenizerConfig:
    """The checkpoint's copy stands for a name that it was saved under and that is no path here, such as the hub's."""
    flags, source = origin.config.tokenizer, origin.source
    if source is None or (name := flags.tokenizer_model) is None or os.path.exists(name):
        return flags
    if (source.tokenizer_name, source.tokenizer.tokenizer_type) == (name, flags.tokenizer_type):
        return replace(flags, tokenizer_model=source.tokenizer.tokenizer_model)
    return flags


def _saved_tokenizer(origin: Origin) -> Tokenizer | None:
    """Returns the checkpoint's tokenizer, if it can be had. Only `--extend-vocab` is worth a call to the hub."""
    assert origin.source is not None
    flags = origin.source.tokenizer
    on_hub = flags.tokenizer_type == "HuggingFaceTokenizer" and not os.path.exists(flags.tokenizer_model or "")
    return available(flags) if origin.config.checkpoint.extend_vocab or not on_hub else None


def check_tokenizer(origin: Origin, new: Tokenizer) -> list[str]:
    """Refuses a tokenizer that the checkpoint was not trained with. Returns a notice if the user allows the change."""
    source = origin.source
    if source is None or source.tokenizer == tokenizer_flags(origin) or (old := _saved_tokenizer(origin)) is None:
        return []
    if not (change := _difference(origin, old, new)):
        return []
    if origin.config.checkpoint.allow_tokenizer_change:
        return [f"warning: the tokenizer is not that of {source.path}: {change}"]
    with naming_last_good(source.path):
        assert source.tensors  # which checks the copy's checksum, since damage would be the cause to name
    own = source.tokenizer.tokenizer_model or source.tokenizer.vocab_file
    raise UserError(
        f"The tokenizer is not the one that {source.path} was trained with: {change}. Restore it"
        f"{f' from {own}' if own else ''}. To add tokens, pass --extend-vocab; for any other change, "
        "--allow-tokenizer-change."
    )


def _difference(origin: Origin, old: Tokenizer, new: Tokenizer) -> str | None:
    """A new run may rename special tokens and end documents with another, as a chat model does. A resume may not."""
    config = origin.config
    strict = origin.resuming and not (config.checkpoint.extend_vocab or config.run.skip_train)
    if old.model is None and new.model is None and origin.source and origin.source.data is None:
        return None  # Megatron's releases differ in what NullTokenizer's --vocab-size counts
    if strict:
        facts = {"size": (old.size, new.size), "end of document": (old.eod, new.eod), "pad id": (old.pad, new.pad)}
        for name, (before, now) in facts.items():
            if before != now:
                return f"its {name} was {before} and is {now}"
        if old.model is not None and new.model is None:
            return "it is NullTokenizer, so later checkpoints would hold no copy of the real one"
    if [path.read_bytes() for path in old.files] == [path.read_bytes() for path in new.files]:
        return None
    if change := old.first_change(new, specials=strict):
        return change
    if strict and old.model is not None:
        for text in SAMPLES:
            with suppress(ValueError):  # a tokenizer of whole words may lack these
                if old.encode(text) != new.encode(text):
                    return f"it gives other ids for {quoted(text)}"
    return None


def new_tokens(origin: Origin, size: int, rows: int) -> tuple[range | None, list[str]]:
    """Returns the ids that `--extend-vocab` starts anew, for a tokenizer of this size, and lines for start-up."""
    source, flags = origin.source, origin.config.checkpoint
    if source is None or (origin.resuming and not flags.extend_vocab):
        return None, []
    saved = source.model.vocab_size
    old_size: int | None = size
    if source.tokenizer != tokenizer_flags(origin):
        old = _saved_tokenizer(origin)
        old_size = max(old.size, named_size(source.tokenizer)) if old else None
    new = range(min(old_size or saved, saved), size)
    if not flags.extend_vocab:
        if new and not flags.allow_tokenizer_change:
            raise UserError(
                f"{len(new)} tokens are new since {source.path}, and would start from its padding rows, which were "
                "trained never to be chosen. Pass --extend-vocab to start them at the mean of the others, or "
                "--allow-tokenizer-change to keep those rows."
            )
        return None, []
    lines = []
    if new:
        lines.append(f"--extend-vocab: {len(new)} new tokens start at the mean of the first {new.start} embedding rows")
    if rows > saved:
        lines.append(f"--extend-vocab added {rows - saved} embedding rows, each the mean of the others")
    if old_size is None:
        lines.append(
            f"warning: the tokenizer of {source.path} is not here, so --extend-vocab cannot tell its padding rows from "
            f"its tokens. Any new token below id {saved} keeps the row that it finds."
        )
    if not lines and not origin.resuming:
        raise UserError(
            f"--extend-vocab has nothing to do: the tokenizer in {source.path} has all {size} tokens already. If you "
            "added tokens to it in place, restore it, save the new one elsewhere, and pass that as --tokenizer-model. "
            "Otherwise drop the flag."
        )
    return new, lines
