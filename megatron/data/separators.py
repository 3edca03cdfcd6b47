"""Finds out from a sample of each file what parts its documents, which need not be what the tokenizer says.

Qwen's chat tokenizers pad with the token that ends a document for its base models. Taken for padding, it would be read
as id 0 and never learned. Real padding comes in runs, while a separator stands alone.
"""

from collections.abc import Sequence

import numpy as np

from megatron.config import Config
from megatron.config.flag import option
from megatron.data.indexed import TokenFile
from megatron.data.tokenizers import Tokenizer
from megatron.errors import UserError

PLACES = 16


def pad_is_separator(files: Sequence[TokenFile], tokenizer: Tokenizer) -> dict[str, bool]:
    """Says, by prefix, whether the pad id mostly stands alone in a file. A file whose sample lacks it has no entry."""
    found = {}
    for file in files if tokenizer.pad is not None else ():
        edges = np.flatnonzero(np.diff(_sample(file) == tokenizer.pad, prepend=False, append=False))
        if len(runs := edges[1::2] - edges[::2]):
            found[file.prefix] = 2 * int(np.count_nonzero(runs == 1)) > len(runs)
    return found


def check_document_ends(files: Sequence[TokenFile], tokenizer: Tokenizer, config: Config) -> None:
    """Refuses a mask that acts at the end-of-document token, on documents that do not end in it."""
    data = config.data
    needed = {
        "eod_mask_loss": True,
        "reset_attention_mask": not data.dataloader_inter_document_masking,
        "reset_position_ids": not data.dataloader_inter_document_masking
        and config.model.position_embedding_type == "learned_absolute",
    }
    masks = [option(name) for name in needed if needed[name] and getattr(data, name)]
    for file in files if masks else ():
        if len(file) > 1 and tokenizer.eod not in _sample(file):
            raise UserError(
                f"The documents of {file.prefix}.bin do not end in id {tokenizer.eod}, the tokenizer's end of "
                f"document, so {' and '.join(masks)} would do nothing. Name the tokenizer that made the data, "
                "preprocess with --append-eod, or use --dataloader-inter-document-masking instead."
            )


def _sample(file: TokenFile) -> np.ndarray:
    """Returns `file.probe` and the tokens around some document ends, which the probe may miss if documents are long."""
    stretches, total = [file.probe], file.start(len(file))
    for sequence in sorted({(len(file) * place - 1) // PLACES for place in range(1, PLACES + 1)}):
        end = file.start(sequence) + file.length(sequence)
        start = max(end - 3, 0)
        stretches.append(file.read(start, min(end + 2, total) - start))
    return np.concatenate(stretches)
