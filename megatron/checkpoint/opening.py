"""From what a user names to an opened checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from megatron.checkpoint import folder, hf, native
from megatron.checkpoint.adapters import on_base
from megatron.checkpoint.checks import check_position
from megatron.checkpoint.files import reading
from megatron.checkpoint.hf import peft
from megatron.checkpoint.megatron_lm import legacy, torch_dist
from megatron.checkpoint.pieces import Damaged
from megatron.checkpoint.source import Base, Source
from megatron.config.checkpoint import HUB, hub_advice, hub_name
from megatron.errors import UserError

# Signs of weights in a form that we do not read. Training from scratch beside them would be a silent loss.
STRANGERS = ("release", "global_step*", "*.safetensors", "*.distcp", "*.gguf", "*.pth", "pytorch_model*")


def open_checkpoint(name: str, step: int | None = None, hub: bool = True, base: str | None = None) -> Source | None:
    """Opens a run's folder, one checkpoint in it, a Hugging Face folder, PEFT's, or a name on the hub.

    None means that nothing has been saved there yet. Whatever is there and cannot be read is an error.
    `base` says where the base of its adapters is, in place of what they say.
    """
    if hub and "/" in name and (repository := hub_name(name)):
        source = hf.open_hf(hf.download(repository, weights=False), repository)
    elif (path := _locate(Path(name), step)) is None:
        return None
    else:
        with naming_last_good(path):
            source = _open(path, base)
    if step is not None and (source.progress or {}).get("iteration") != step:
        raise UserError(f"--ckpt-step {step} does not fit {name}, which is one checkpoint and not of that iteration.")
    if base is not None and source.base is None:
        source.notices.append(f"--lora-base has no effect, since {source.path} names no base")
    return source


def open_existing(name: str, step: int | None = None, flag: str = "--load", base: str | None = None) -> Source:
    source = open_checkpoint(name, step, base=base)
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
    if (root / hf.CONFIG).exists() or (root / peft.CONFIG).exists():
        return root
    if strangers := [path for pattern in STRANGERS for path in root.glob(pattern)]:
        raise UserError(
            f"{root} holds {strangers[0].name} but neither {folder.TRACKER} nor {hf.CONFIG}. "
            "Name a checkpoint of ours, Megatron's or Hugging Face's, or an empty folder to start afresh."
        )
    return None


def _open_base(adapters: Path, given: str | None, named: Base) -> Source:
    """Opens the base of some adapters: where the user says, where it was, or else by its name on the hub."""
    name = given or (named.path if Path(named.path).exists() else named.name)
    if name and (Path(name) / hf.CONFIG).exists():  # the folder may hold the adapters too
        return hf.open_hf(Path(name))
    source = open_checkpoint(name) if name and not (Path(name) / peft.CONFIG).exists() else None
    if source is None:
        raise UserError(
            f"The adapters in {adapters} need their base model, {name or 'which they do not name'}, and it is not "
            f"here. Name it with --lora-base: a folder, or {HUB}OWNER/NAME."
        )
    if source.lora.lora_rank:
        raise UserError(f"{name} has adapters itself, so it is not the base of {adapters}. Correct --lora-base.")
    return source


def _open(path: Path, base: str | None = None) -> Source:
    open_base = partial(_open_base, path, base)
    with reading(path):
        if (path / peft.CONFIG).exists():
            return peft.open_peft(path, open_base)
        source = on_base(_open_by_format(path), open_base)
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
