"""A Hugging Face model's tensors. One table of names serves both directions."""

import json
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from megatron.atomic import write_durably
from megatron.checkpoint import files, tokenizer_files
from megatron.checkpoint.files import DTYPES, Entry
from megatron.checkpoint.hf import multimodal
from megatron.checkpoint.hf.config import flags_from_config, ignored_settings, model_of
from megatron.checkpoint.hf.families import FAMILIES
from megatron.checkpoint.hf.family import Family, Settings, Unsupported
from megatron.checkpoint.hf.packing import Packed, packing
from megatron.checkpoint.hf.quantized import decoded
from megatron.checkpoint.hf.stored import FORMS, respelled, stored_tensors
from megatron.checkpoint.pieces import Stored
from megatron.checkpoint.source import Source, Tensors
from megatron.checkpoint.tokenizer_files import CONFIG, OTHER_TENSORS
from megatron.data import hub
from megatron.errors import UserError

FILE_BYTES = 5 * 10**9
CONSTANTS_DIFFER = 2**-8  # by at most this share, since files hold them rounded to bf16


def download(name: str, weights: bool, revision: str | None = None) -> Path:
    """The local copy of a model on the hub: its settings and tokenizer, and one form of its weights if `weights`."""
    small = [CONFIG, tokenizer_files.GENERATION, *tokenizer_files.PROCESSORS, *tokenizer_files.HUGGING_FACE_FILES]
    for form in ("model*.safetensors*", "pytorch_model*.bin*") if weights else (CONFIG,):
        try:
            folder = hub.snapshot(name, [*small, form], revision)
        except UserError as error:
            if "IncompleteSnapshotError" not in str(error):  # the hub is out of reach, and the cache has only a part
                raise
            folder = hub.snapshot(name, [CONFIG, form], revision)
            print(f"warning: some settings of {name} are not in the cache, and an export lacks them", file=sys.stderr)
        if any(folder.glob(form)):
            break
    return folder


def open_hf(folder: Path, hub_name: str | None = None) -> Source:
    """`folder` of a model on the hub holds only its config so far; the weights are fetched when first needed."""
    whole = files.read_json(folder / CONFIG)
    try:
        config, absent = _as_held(multimodal.text_config(whole), folder, hub_name)
        if multimodal.leaves_tying_to_files(whole) and (names := _tensor_names(folder, hub_name)):
            config["tie_word_embeddings"] = "lm_head.weight" not in map(multimodal.text_name, names)
        flags, ignored = flags_from_config(config), ignored_settings(config)
    except Unsupported as error:
        refusal = f"{folder / CONFIG} has {error}, which megatron-domino cannot compute."
        raise UserError(f"{refusal} {error.way}".strip()) from None
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{folder / CONFIG} lacks the setting {error}.") from None
    except (TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise UserError(f"{folder / CONFIG} has a setting of the wrong type ({error}).") from None
    if ignored and "AutoModelForCausalLM" in (config.get("auto_map") or ()):
        raise UserError(
            f"{folder / CONFIG} has {', '.join(ignored)}, which nothing here follows, and names modelling code of its "
            "own, which may. If that code computes the same without them, remove those keys from a copy of the folder."
        )
    if any((folder / name).is_file() for name in ("tokenizer.json", "merges.txt", "tokenizer.model")):
        flags |= {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": str(folder)}

    def in_files() -> dict[str, Stored]:
        return stored_tensors(download(hub_name, True, revision=folder.name) if hub_name else folder)

    def index() -> Tensors:
        text, _ = _text_and_others(decoded(in_files(), config), whole)
        return {"weight": _logical(text, config, source)}

    def carried() -> dict[str, bytes]:
        """An export is not quantized, so what was gets the type of the model's plain weights, as trained ones do."""
        plain, others = source.tensors["weight"][source.spec.embedding.words.name].dtype, {}
        with files.reading(folder):
            tensors = in_files()
            for name, stored in _text_and_others(decoded(tensors, config), whole)[1].items():
                others[name] = stored.read() if stored is tensors.get(name) else stored.read().to(plain)
        return {OTHER_TENSORS: safetensors.torch.save(others)} if others else {}

    source = Source(path=folder, format="hf", flags=flags, index=index)
    if multimodal.is_multimodal(whole) or FAMILIES[config["model_type"]].untrained != Family.untrained:
        source.carried = carried
    if multimodal.is_multimodal(whole):
        source.notices.append(f"taking the text model of {folder}; an export puts its other tensors back unchanged")
    source.notices += [f"{folder} holds no tensors for {key} in its {CONFIG}, so it is taken as 0" for key in absent]
    if ignored:
        source.notices.append(
            f"warning: nothing here follows {', '.join(ignored)} in {folder / CONFIG}. "
            "At most, transformers trains otherwise by them."
        )
    return source


def _text_and_others(tensors: dict[str, Stored], whole: Settings) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """Returns the tensors that we train, named as in a model of text alone, and the rest under their own names."""
    family, text, others = FAMILIES[multimodal.text_config(whole)["model_type"]], {}, {}
    for name, stored in tensors.items():
        inner = multimodal.text_name(name)
        if re.fullmatch(family.untrained, name) or (inner is None and multimodal.is_multimodal(whole)):
            others[name] = stored
        else:
            text[inner or name] = stored
    return text, others


def _as_held(config: Settings, folder: Path, hub_name: str | None) -> tuple[Settings, list[str]]:
    """The config without the parts that it names and the files lack, and their keys. transformers saves such files."""
    family = FAMILIES.get(config.get("model_type", ""))
    if not family or not family.optional:
        return config, []
    named = [key for key in family.optional if (family.defaults | config)[key]]
    held = _tensor_names(folder, hub_name) if named else []
    absent = [key for key in named if not any(name.endswith(family.optional[key]) for name in held)]
    return config | dict.fromkeys(absent, 0), [key for key in absent if key in config]


def _tensor_names(folder: Path, hub_name: str | None) -> list[str]:
    """Reads the names from the index where there is one, which spares a dry run the weights' download."""
    if hub_name:
        folder = hub.snapshot(hub_name, [CONFIG, "*.index.json"], folder.name)
    for single in FORMS:
        if not (folder / single).exists() and (index := folder / f"{single}.index.json").exists():
            with files.reading(index):
                return list(files.read_json(index)["weight_map"])
    folder = download(hub_name, True, revision=folder.name) if hub_name else folder
    with files.reading(folder):
        return list(stored_tensors(folder)) if any((folder / single).exists() for single in FORMS) else []


def write_hf(
    source: Source, folder: Path, dtype: torch.dtype | None, whole: Settings, others: Mapping[str, Tensor]
) -> None:
    """Writes `whole` as config.json, the weights one tensor at a time, and the tensors `others` as they are."""
    config = multimodal.text_config(whole)
    dtype = dtype or source.tensors["weight"][source.spec.embedding.words.name].dtype
    family, (model, moe) = FAMILIES[config["model_type"]], model_of(config)
    held = source.refusing_non_finite(dtype).tensors["weight"]
    source.check_shapes()

    def values(packed: Packed) -> Tensor:
        tensor = packed.pack([held.get(each.name) or Stored.zeros(each.shape, dtype) for each in packed.parts])
        # A gain's first value says whether it is stored less 1.
        first = packed.parts[0]
        shift = first.fill - source.spec.weights[first.name].fill if first.role == "gain" else 0
        return tensor.double() + shift if shift else tensor

    entries = [Entry(name, shape, dtype, partial(torch.zeros, shape)) for name, shape in _zeros(config).items()]
    entries += [Entry(name, (), dtype, partial(torch.tensor, value)) for name, value in _constants(config).items()]
    for packed in packing(family, model, moe):
        # The bias that picks experts moves in steps too small for 16 bits.
        stored_as = torch.float32 if packed.parts[0].role == "buffer" else dtype
        entries.append(Entry(packed.name, packed.shape, stored_as, partial(values, packed)))
    if multimodal.is_multimodal(whole):
        entries = [replace(entry, key=multimodal.whole_name(entry.key, others)) for entry in entries]
    entries += [Entry(name, tuple(tensor.shape), tensor.dtype, tensor.detach) for name, tensor in others.items()]
    groups: list[list[Entry]] = [[]]
    filled = 0
    for entry in entries:
        if filled and filled + entry.nbytes > FILE_BYTES:
            groups.append([])
            filled = 0
        groups[-1].append(entry)
        filled += entry.nbytes
    names = [f"model-{i + 1:05d}-of-{len(groups):05d}.safetensors" for i in range(len(groups))]
    for name, group in zip(names if len(groups) > 1 else ["model.safetensors"], groups):
        files.write_tensors(folder / name, group)
    if len(groups) > 1:
        size = sum(entry.nbytes for group in groups for entry in group)
        where = {entry.key: name for name, group in zip(names, groups) for entry in group}
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": where})
    write_json(folder / CONFIG, {**whole, "torch_dtype": str(dtype).removeprefix("torch.")})


def write_json(path: Path, value: Any) -> None:
    write_durably(path, json.dumps(value, indent=2).encode() + b"\n")


def _zeros(config: Settings) -> dict[str, tuple[int, ...]]:
    family = FAMILIES[config["model_type"]]
    return {name: shape for listed in family.zeros for name, shape in listed(family.defaults | config).items()}


def _constants(config: Settings) -> dict[str, float]:
    family = FAMILIES[config["model_type"]]
    return {name: value for listed in family.constants for name, value in listed(family.defaults | config).items()}


def _logical(theirs: dict[str, Stored], config: Settings, source: Source) -> dict[str, Stored]:
    weights: dict[str, Stored] = {}
    family = FAMILIES[config["model_type"]]
    table = packing(family, source.model, source.moe)
    theirs = respelled(theirs, [*(packed.name for packed in table), *_zeros(config), *_constants(config)])
    for mend in family.mends:
        theirs = mend(theirs, source.model)
    for packed in table:
        name = packed.name
        if (stored := theirs.pop(name, None)) is None:
            raise UserError(f"{source.path} lacks the tensor {name}, which its {CONFIG} calls for.")
        if stored.dtype not in DTYPES.values():
            raise UserError(
                f"{source.path} holds {name} as {stored.dtype}, without scales that its {CONFIG} describes. "
                "Load a model that is not quantized, or whose quant_method is fp8 or mxfp4."
            )
        as_it_is = len(packed.parts) == 1 and not packed.experts and stored.shape  # checked under its logical name
        if not as_it_is and stored.shape != packed.shape:
            raise UserError(
                f"{name} is {list(stored.shape)} in {source.path}, but its {CONFIG} calls for {list(packed.shape)}."
            )
        weights |= {part.name: each for part, each in zip(packed.parts, packed.unpack(stored))}
    for name in _zeros(config):
        if (stored := theirs.pop(name, None)) and stored.read().any():
            raise UserError(f"{source.path} has a {name} that is not zero, which megatron-domino cannot compute.")
    for name, value in _constants(config).items():
        if (stored := theirs.pop(name, None)) and not ((stored.read() / value - 1).abs() <= CONSTANTS_DIFFER).all():
            raise UserError(f"{source.path} has a {name} that is not {value}, which megatron-domino cannot compute.")
    words = weights[source.spec.embedding.words.name]
    if (head := theirs.get("lm_head.weight")) and not torch.equal(head.read(), words.read()):
        raise UserError(
            f"{source.path} has an lm_head.weight of its own. Set tie_word_embeddings to false in {CONFIG}."
        )
    # Layers of multi-token prediction past the config's count change no logit.
    spare = tuple(name.removesuffix(end) for name in theirs for end in family.optional.values() if name.endswith(end))
    if extra := sorted(name for name in theirs if name != "lm_head.weight" and not name.startswith(spare)):
        raise UserError(f"{source.path} holds the tensor {extra[0]}, which its {CONFIG} has no place for.")
    return weights
