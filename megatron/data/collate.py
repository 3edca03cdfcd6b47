"""Turns samples into a micro-batch on the host: checks the ids, and works out the masks and positions.

Every mask follows from one array, the position at which each token's document begins. An end-of-document token
belongs to the document that it ends.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from megatron.batch import Batch
from megatron.config.data import DataConfig
from megatron.data import padding
from megatron.data.samples import Sample
from megatron.data.tokenizers import Tokenizer
from megatron.errors import UserError

KEYS = {"tokens": np.int64, "labels": np.int64, "loss_mask": np.float32, "position_ids": np.int64}
BOUNDS = "cu_seqlens"
IGNORED = -100  # a label that has no loss, as in PyTorch


def check_ids(ids: np.ndarray, tokenizer: Tokenizer, limit: int, where: str) -> None:
    """Refuses an id that is out of range.

    Unchecked, a stray id trains a padding row, or gives an anonymous device-side assertion.
    """
    if tokenizer.pad is not None:
        ids = ids[ids != tokenizer.pad]
    low, high = int(ids.min(initial=0)), int(ids.max(initial=0))
    if low < 0 or high >= limit:
        fix = "Pass the tokenizer flags that the data was made with"
        if tokenizer.model is None:
            fix += ": for NullTokenizer, its --vocab-size and --null-tokenizer-eod-id"
        raise UserError(
            f"{where} has token id {low if low < 0 else high}, outside the tokenizer's {tokenizer.size} ids. {fix}. "
            "With --allow-tokenizer-change, ids may reach into the padded vocabulary."
        )


class Collator:
    def __init__(
        self, config: DataConfig, seq_length: int, tokenizer: Tokenizer, id_limit: int, own_positions: bool
    ) -> None:
        """With `own_positions`, RoPE will read the positions. As in Megatron, --reset-position-ids is not for RoPE."""
        self.config, self.seq_length, self.tokenizer = config, seq_length, tokenizer
        self.id_limit, self.own_positions = id_limit, own_positions
        self.pad_is_separator: dict[str, bool] = {}  # by a file's prefix, where its sample has shown it

    def __call__(self, items: Sequence[Any], names: Sequence[str]) -> Batch:
        """An item is a `Sample`, `seq_length + 1` ids, or a dictionary like Megatron's. `names` are for errors."""
        rows = [self._row(item, name) for item, name in zip(items, names)]
        fields: dict[str, Any] = {field: torch.from_numpy(np.stack([row[field] for row in rows])) for field in rows[0]}
        return Batch(**fields, own_positions=self.own_positions)

    def _fields(self, item: Any, name: str) -> dict[str, np.ndarray]:
        if not isinstance(item, Mapping):
            ids = _array(item.ids if isinstance(item, Sample) else item, self.seq_length + 1, np.int64, name)
            return {"tokens": ids[:-1], "labels": ids[1:]}
        if not {"tokens", "labels"} <= item.keys():
            raise UserError(f"{name} has the keys {list(item)}. A dictionary needs 'tokens' and 'labels'.")
        if unknown := [key for key in item if key not in (*KEYS, BOUNDS)]:
            raise UserError(
                f"{name} has the key {unknown[0]!r}, which nothing reads. The keys are {', '.join(KEYS)} and, in place "
                f"of an attention mask, {BOUNDS}. Correct it, or leave it out."
            )
        return {
            key: _array(item[key], self.seq_length, dtype, f"'{key}' of {name}")
            for key, dtype in KEYS.items()
            if key in item
        }

    def _row(self, item: Any, name: str) -> dict[str, np.ndarray]:
        config, pad = self.config, self.tokenizer.pad
        if isinstance(item, Sample) and item.file is not None:
            name = f"{item.file.prefix}.bin ({name})"
        row = self._fields(item, name)
        tokens, counted = row["tokens"], (row["labels"] != IGNORED) | isinstance(item, Sample)
        labels = row["labels"] = row["labels"] * counted
        check_ids(np.concatenate([tokens, labels]), self.tokenizer, self.id_limit, name)

        positions = np.arange(self.seq_length)
        ends = tokens == self.tokenizer.eod
        mask = row.get("loss_mask", np.ones(self.seq_length, np.float32)) * counted
        if isinstance(item, Sample):
            mask = mask * (positions < self.seq_length - item.filler)
        pad_tokens = np.zeros_like(ends)
        if pad is not None:
            pad_tokens, pad_labels = self._padding(item, tokens == pad, labels == pad)
            mask = np.where(pad_labels, 0, mask)
            row["tokens"], row["labels"] = np.where(pad_tokens, 0, tokens), np.where(pad_labels, 0, labels)

        after_eod, after_bound = padding.starts_after(ends), np.zeros_like(positions)
        if config.dataloader_inter_document_masking:
            counts = self._lengths(item, name)
            after_bound = np.repeat(np.cumsum(counts) - counts, counts)[: self.seq_length]
            mask = np.where(positions < counts[:-1].sum(), mask, 0)
        elif isinstance(item, Mapping) and BOUNDS in item:
            raise UserError(f"{name} has '{BOUNDS}'. Pass --dataloader-inter-document-masking, which applies them.")
        starts = np.maximum(after_bound, after_eod) if config.reset_attention_mask else after_bound
        if not isinstance(item, Sample):  # a file's window may begin anywhere
            on_the_left = padding.leading(pad_tokens, starts)
            after_padding = padding.starts_after(on_the_left & ~np.roll(on_the_left, -1))
            if after_padding.any() and not config.masks_documents:
                raise UserError(
                    f"{name} is padded on the left, so its tokens would attend to the padding. Pad on the right, or "
                    f"give '{BOUNDS}' and pass --dataloader-inter-document-masking."
                )
            after_bound, starts = np.maximum(after_bound, after_padding), np.maximum(starts, after_padding)
            mask = np.where(on_the_left, 0, mask)

        trained = mask != 0
        if config.eod_mask_loss:  # a document's own end is no padding, but a run of such tokens is
            mask, trained = np.where(ends, 0, mask), trained & ~(ends & (labels == self.tokenizer.eod))
        row["loss_mask"], row["padding"] = mask, padding.trailing(trained, starts) | (pad_tokens & ~trained)
        if config.masks_documents:
            row["first_keys"] = starts
        if "position_ids" not in row:
            learned_starts = np.maximum(after_bound, after_eod) if config.reset_position_ids else after_bound
            row["position_ids"] = positions - (starts if self.own_positions else learned_starts)
        elif not 0 <= row["position_ids"].min() <= row["position_ids"].max() < self.seq_length:
            raise UserError(f"'position_ids' of {name} must lie from 0 to {self.seq_length - 1}.")
        return row

    def _padding(self, item: Any, tokens: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Takes where the tokens and the labels are the pad id, and returns where they are padding and no separator."""
        file = item.file if isinstance(item, Sample) else None
        separates = self.pad_is_separator.get(file.prefix) if file is not None else None
        if separates is False or (self.tokenizer.pad or 0) >= self.id_limit:
            return tokens, labels
        if separates:
            return np.zeros_like(tokens), np.zeros_like(labels)
        # Nothing else is known of this data, so a pad id is padding if it is beside another, or ends the sample.
        beside_tokens = np.append(False, tokens[:-1]) | np.append(tokens[1:], False) | labels
        return tokens & beside_tokens, labels & (tokens | np.append(labels[1:], True))

    def _lengths(self, item: Any, name: str) -> np.ndarray:
        """Returns the lengths of the sample's documents, and of what fills it up."""
        if isinstance(item, Sample):
            return np.array([*(excerpt.count for excerpt in item.excerpts), item.filler])
        if not isinstance(item, Mapping) or BOUNDS not in item:
            raise UserError(
                f"--dataloader-inter-document-masking needs .idx files or '{BOUNDS}', and {name} has neither. "
                "Add the key, or use --reset-attention-mask."
            )
        with suppress(ValueError, TypeError, IndexError):
            bounds = np.asarray(item[BOUNDS])
            if bounds.ndim == 1 and bounds.dtype.kind in "iu" and bounds[0] == 0:
                lengths = np.diff(bounds.astype(np.int64), append=self.seq_length)
                if lengths.min() >= 0:
                    return lengths
        raise UserError(
            f"'{BOUNDS}' of {name} must be whole numbers that rise from 0 to at most {self.seq_length}: where each "
            "example starts, and where the last ends."
        )


def _array(value: Any, length: int, dtype: type, name: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        array = np.empty(0, object)
    if array.shape != (length,) or array.dtype.kind not in ("iu" if dtype is np.int64 else "iufb"):
        raise UserError(
            f"{name} must be {length} {'whole ' if dtype is np.int64 else ''}numbers on the host, to fit --seq-length; "
            f"it is a {type(value).__name__} of shape {array.shape} and type {array.dtype}."
        )
    return array.astype(dtype, copy=False)
