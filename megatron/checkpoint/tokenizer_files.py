"""A tokenizer's files travel with each checkpoint, so that it can be resumed, sampled or exported on another machine.

So do the settings of a model that came from Hugging Face, and its tensors that we do not train, such as a vision
encoder's. An export writes them again.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron.atomic import write_durably
from megatron.checkpoint.files import read_json, reading
from megatron.checkpoint.source import Source
from megatron.config.checkpoint import hub_name
from megatron.config.data import TokenizerConfig
from megatron.data import hub
from megatron.data.tokenizers import Tokenizer, build_tokenizer, read_settings
from megatron.errors import UserError

FOLDER = "tokenizer"
CONFIG, GENERATION = "config.json", "generation_config.json"
PROCESSORS = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
)
OTHER_TENSORS = "other_tensors.safetensors"
SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
HUGGING_FACE_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", *SETTINGS)


def _stored_names(tokenizer_type: str) -> dict[str, str]:
    """Returns, for each flag that names a file, that file's name in a checkpoint. "" is the folder itself."""
    return {
        "GPT2BPETokenizer": {"vocab_file": "vocab.json", "merge_file": "merges.txt"},
        "HuggingFaceTokenizer": {"tokenizer_model": ""},
        "TikTokenizer": {"tokenizer_model": "tiktoken.json"},
        "NullTokenizer": {},
    }.get(tokenizer_type, {"tokenizer_model": "tokenizer.model"})


def settings_folder(config: TokenizerConfig) -> Path | None:
    """Returns the folder with the settings of a tokenizer that is named by a file."""
    for field, name in _stored_names(config.tokenizer_type).items():
        if (path := Path(getattr(config, field) or "")).is_file() and name in ("", path.name):
            return path.parent
    return None


def collect(config: TokenizerConfig) -> dict[str, bytes]:
    """The contents of those of the tokenizer's files that can be found, by stored name."""
    paths, folder, patterns = {}, settings_folder(config), [*SETTINGS]
    for field, name in _stored_names(config.tokenizer_type).items():
        if (text := getattr(config, field)) is None:
            continue
        if name or Path(text).is_file():
            paths[name or "tokenizer.json"] = Path(text)
        else:
            folder, patterns = Path(text) if Path(text).exists() else _downloaded(config), [*HUGGING_FACE_FILES]
    if folder:
        paths |= {
            str(path.relative_to(folder)): _own(path, folder) for pattern in patterns for path in folder.glob(pattern)
        }
    contents = {}
    for name, path in paths.items():
        with reading(path):
            if path.is_file():
                contents[name] = path.read_bytes()
    bare = config.tokenizer_type == "HuggingFaceTokenizer" and contents and "tokenizer.json" not in contents
    if bare and (built := available(config)):  # how it cuts words may follow from a config.json that stays behind
        contents["tokenizer.json"] = built.model.to_str().encode()
    return contents


def _own(path: Path, folder: Path) -> Path:
    """Returns `path`, unless it links to an unrelated file, which a copy would hand to whoever gets the model."""
    target = Path(os.path.realpath(path))
    related = target.is_relative_to(folder.resolve()) or target.name == path.name or "blobs" in target.parts[-3:-1]
    if not related and target.exists():  # the hub's cache keeps every file under blobs/
        raise UserError(
            f"{path} is a link to {target}, which would be copied into checkpoints and exports. If that is meant, put "
            "a copy in the link's place; otherwise remove the link."
        )
    return path


def _downloaded(config: TokenizerConfig) -> Path | None:
    if (repository := hub_name(config.tokenizer_model or "")) is None:
        return None
    try:
        return hub.snapshot(repository, HUGGING_FACE_FILES)
    except UserError:  # without the hub, what built the tokenizer may still be in its cache
        return built.files[0].parent if (built := available(config)) else None


def available(config: TokenizerConfig) -> Tokenizer | None:
    try:
        return build_tokenizer(config)
    except UserError:
        return None


def named_size(config: TokenizerConfig) -> int:
    """The ids that the settings beside a tokenizer's file reach to. A SentencePiece model does not know of them."""
    if (folder := settings_folder(config)) is None:
        return 0
    with reading(folder):
        settings = read_settings(lambda name: folder / name if (folder / name).is_file() else None)
        return max((int(index) + 1 for index in settings.get("added_tokens_decoder", {})), default=0)


def model_settings(source: Source | None, config: TokenizerConfig) -> tuple[dict[str, bytes], list[str]]:
    """Returns the files that an export of these weights with this tokenizer needs, and warnings."""
    folder = source and (source.path if source.format == "hf" else source.path / FOLDER)
    settings = {
        name: read_json(_own(folder / name, folder))
        for name in (CONFIG, GENERATION)
        if folder and (folder / name).is_file()
    }
    lost = []
    if source and settings and source.tokenizer != config and (old := available(source.tokenizer)):
        new = build_tokenizer(config)
        inner = settings.get(CONFIG, {}).get("text_config") or {}
        for name, values in [*settings.items(), (f"{CONFIG}'s text_config", inner)]:
            for key in [key for key in values if re.search("_token_id|suppress_tokens|_words_ids", key)]:
                if not all(old.agrees(new, index) for index in _numbers(values[key])):
                    lost.append(f"{key} in {name}")
                    del values[key]
    warnings = [f"this tokenizer has other tokens at the ids of {', '.join(lost)}, so those settings are dropped"]
    contents = {name: json.dumps(values, indent=2).encode() for name, values in settings.items()}
    if source and folder:
        for path in (folder / name for name in (*PROCESSORS, OTHER_TENSORS) if (folder / name).is_file()):
            with reading(path):
                contents[path.name] = _own(path, folder).read_bytes()
        contents |= source.carried()
    return contents, warnings if lost else []


def _numbers(value: Any) -> list[int]:
    if isinstance(value, list):
        return [number for item in value for number in _numbers(item)]
    return [value] if isinstance(value, int) else []


def write(folder: Path, contents: Mapping[str, bytes]) -> None:
    for name, content in contents.items():
        write_durably(folder / name, content)


def relocated(flags: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns `flags`, with the tokenizer's paths pointing at the copies in `folder`."""
    names = _stored_names(flags.get("tokenizer_type", "NullTokenizer"))
    return flags | {field: str(folder / name) for field, name in names.items() if (folder / name).exists()}
