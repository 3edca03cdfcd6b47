"""From what a user names to an opened checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron.checkpoint import folder, hf, native
from megatron.checkpoint.checks import check_position
from megatron.checkpoint.files import reading
from megatron.checkpoint.megatron_lm import legacy, torch_dist
from megatron.checkpoint.pieces import Damaged
from megatron.checkpoint.source import Source
from megatron.config.checkpoint import hub_advice, hub_name
from megatron.errors import UserError

# Signs of weights in a form that we do not read. Training from scratch beside them would be a silent loss.
STRANGERS = ("release", "global_step*", "*.safetensors", "*.distcp", "*.gguf", "*.pth", "pytorch_model*")


def open_checkpoint(name: str, step: int | None = None, hub: bool = True) -> Source | None:
    """Opens a run's folder, one checkpoint in it, a Hugging Face folder or a name on the hub.

    None means that nothing has been saved there yet. Whatever is there and cannot be read is an error.
    """
    if hub and "/" in name and (repository := hub_name(name)):
        source = hf.open_hf(hf.download(repository, weights=False), repository)
    elif (path := _locate(Path(name), step)) is None:
        return None
    else:
        with naming_last_good(path):
            source = _open(path)
    if step is not None and (source.progress or {}).get("iteration") != step:
        raise UserError(f"--ckpt-step {step} does not fit {name}, which is one checkpoint and not of that iteration.")
    return source


def open_existing(name: str, step: int | None = None, flag: str = "--load") -> Source:
    source = open_checkpoint(name, step)
    if source is None:
        raise UserError(
            f"{flag} {name} holds no checkpoint. Name a run's --save folder or a Hugging Face model.{hub_advice(name)}"
        )
    return source


@contextmanager
def naming_last_good(failed: Path) -> Iterator[None]:
    """Adds to a report of damage the newest other checkpoint whose description and files are all in place."""
    try:
        yield
    except Damaged as error:
        others = [path for path in folder.beside(failed) if path != failed]
        if good := next((path for path in reversed(others) if _opens(path)), None):
            way = f"The last good checkpoint is {good}: load it with --ckpt-step {folder.iteration_of(good)}."
        else:
            way = "There is no good checkpoint beside it."
        raise UserError(f"{error} {way}") from None


def _opens(path: Path) -> bool:
    try:
        (source := _open(path)).check_files()
        return bool(source.tensors)
    except UserError:
        return False


def _is_checkpoint(path: Path) -> bool:
    marks = (native.MANIFEST, native.INDEX, torch_dist.METADATA, legacy.RANK_FOLDERS)
    return any(any(path.glob(mark)) for mark in marks)


def _locate(root: Path, step: int | None) -> Path | None:
    with reading(root):
        if not root.exists():
            return None
        if not root.is_dir():
            raise UserError(f"{root} is a file. Name the folder that holds {folder.TRACKER} or {hf.CONFIG}.")
    present = folder.listed(root)
    if _is_checkpoint(root):
        return root
    if step is not None and present:
        if chosen := [path for path in present if folder.iteration_of(path) == step]:
            return chosen[-1]
        have = ", ".join(str(folder.iteration_of(path)) for path in present[-20:])
        raise UserError(f"--ckpt-step {step} is not in {root}, which has iterations {have}.")
    with naming_last_good(root / folder.TRACKER):
        if newest := folder.newest(root):
            return newest
    if present:
        raise UserError(
            f"{root} holds {present[-1].name} but no {folder.TRACKER}, so it may be unfinished. "
            f"Load it with --ckpt-step {folder.iteration_of(present[-1])}, or move it away to start afresh."
        )
    if (root / hf.CONFIG).exists():
        return root
    if strangers := [path for pattern in STRANGERS for path in root.glob(pattern)]:
        raise UserError(
            f"{root} holds {strangers[0].name} but neither {folder.TRACKER} nor {hf.CONFIG}. "
            "Name a checkpoint of ours, Megatron's or Hugging Face's, or an empty folder to start afresh."
        )
    return None


def _open(path: Path) -> Source:
    with reading(path):
        source = _open_by_format(path)
        check_position(source.progress, source.counters, source.data)
        return source


def _open_by_format(path: Path) -> Source:
    if not path.is_dir():
        raise Damaged(f"{path.parent / folder.TRACKER} names {path.name}, which is not there.")
    if (path / native.MANIFEST).exists() or any(path.glob("rank_*.safetensors")):
        return native.open_native(path)
    if (path / torch_dist.METADATA).exists() or any(path.glob("*.distcp")):
        return torch_dist.open_torch_dist(path)
    if any(path.glob(legacy.RANK_FOLDERS)):
        return legacy.open_legacy(path)
    if (path / hf.CONFIG).exists():
        return hf.open_hf(path)
    raise Damaged(f"{path} holds no {native.MANIFEST}, {torch_dist.METADATA} or {legacy.RANK_FOLDERS}.")
