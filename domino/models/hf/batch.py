"""The arguments of one call of a transformers model that can be sliced, checked on their copies on the host."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from domino.slices import Slice

IGNORED = -100
PER_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
INTEGERS = ("input_ids", "attention_mask", "position_ids", "labels", "shift_labels")
DOCUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")  # of padding-free collators
KNOWN = (*PER_TOKEN, *DOCUMENTS, "labels", "shift_labels", "num_items_in_batch", "output_hidden_states", "return_dict")


def to_read(given: dict[str, Any]) -> dict[str, Tensor]:
    """Returns the arguments that the checks need on the host."""
    tensors = {name: given.get(name) for name in (*INTEGERS, "cu_seq_lens_q")}
    return {name: x for name, x in tensors.items() if isinstance(x, Tensor) and x.ndim <= 2}


def shape_of(given: dict[str, Any]) -> tuple[int, int]:
    """Returns the micro-batch's rows and positions."""
    if ("input_ids" in given) == ("inputs_embeds" in given):
        raise ValueError("pass either input_ids or inputs_embeds")
    shape = given["input_ids"].shape if "input_ids" in given else given["inputs_embeds"].shape[:-1]
    for name in INTEGERS:
        allowed = (shape, (1, *shape[1:])) if name == "position_ids" else (shape,)
        if name in given and (len(shape) != 2 or getattr(given[name], "shape", None) not in allowed):
            raise ValueError(f"{name} must be a tensor of [rows, positions], with an entry for each input token")
    return shape[0], shape[1]


def targets(given: dict[str, Any]) -> Tensor | None:
    """Returns the token that each position predicts. They are shifted before slicing, so none is lost at an edge."""
    if "labels" not in given:
        return None
    return given["shift_labels"] if "shift_labels" in given else F.pad(given["labels"][:, 1:], (0, 1), value=IGNORED)


def require_ids(name: str, ids: Tensor, count: int) -> None:
    """Refuses an id that no rank holds, which would pass for one that another rank holds."""
    low, high = map(int, ids.aminmax())
    if low < 0 or high >= count:
        raise ValueError(f"{name} holds {low if low < 0 else high}, outside the vocabulary of {count}")


def require_same_documents(host: dict[str, Tensor], rows: int) -> None:
    """Slices find their documents in `position_ids`, so those must be the ones that `cu_seq_lens_q` lists."""
    found = _bounds(host["position_ids"].expand(rows, -1)) if "position_ids" in host else None
    if found is None or not torch.equal(host["cu_seq_lens_q"].unique(), found):
        raise ValueError("with cu_seq_lens_q, pass position_ids that are 0 where each of its documents starts")


def documents_of(piece: Slice, positions: Tensor, device: torch.device) -> dict[str, Any]:
    """Returns the arguments that tell flash attention where the documents in a batch slice start."""
    bounds = _bounds(piece.of(positions))
    longest, bounds = int(bounds.diff().max()), bounds.int().to(device, non_blocking=True)
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


def _bounds(positions: Tensor) -> Tensor:
    starts = positions == 0
    starts[:, 0] = True
    return F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=positions.numel())
