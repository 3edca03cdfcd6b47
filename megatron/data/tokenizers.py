"""Megatron's tokenizer types, on the `tokenizers`, `sentencepiece` and `tiktoken` libraries.

Each library is imported when its type is asked for. No code from a tokenizer's folder is ever run.
"""

import base64
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron.config.checkpoint import hub_advice, hub_name
from megatron.config.data import TokenizerConfig
from megatron.config.flag import option, quoted
from megatron.data.byte_level import CLASSES, as_class, read_pair
from megatron.data.hub import once_a_node
from megatron.errors import UserError, summary

END_OF_TEXT = "<|endoftext|>"
USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
TIKTOKEN_SPECIALS = ("<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>")
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
TIKTOKEN_PATTERNS = {
    "v1": _LEAD + r"+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}


@dataclass(frozen=True)
class Tokenizer:
    size: int  # without padding rows
    eod: int
    pad: int | None  # None unless it differs from the other special ids, since it is masked out of the loss
    encode: Callable[[str], list[int]]  # raises ValueError for text that it cannot take
    spell: Callable[[list[int]], str]
    files: tuple[Path, ...] = ()
    piecewise: bool = False  # a long text is better given to `long_texts.in_pieces`
    model: Any = None  # the library's own object
    settings: dict[str, Any] = field(default_factory=dict)  # a Hugging Face tokenizer's

    def decode(self, ids: Sequence[int]) -> str:
        """Ids of the model's padding rows have no text, and are left out."""
        return self.spell([int(token) for token in ids if 0 <= token < self.size])

    def agrees(self, other: "Tokenizer", token: int) -> bool:
        """Says whether both have one token at that id. SentencePiece decodes its special pieces to no text."""
        name = self._name(token)
        return (name is not None and name == other._name(token)) or self.decode([token]) == other.decode([token])

    def first_change(self, new: "Tokenizer", specials: bool) -> str | None:
        """Describes the first token that is another in `new`. Without `specials`, special tokens may be renamed."""
        if self.model is None or new.model is None:  # NullTokenizer stands for any tokens
            return None
        free: dict[int, Any] = {} if specials else getattr(self.model, "get_added_tokens_decoder", dict)()
        for token in range(self.size):
            if token not in free and not self.agrees(new, token):
                return f"id {token} was {quoted(self.decode([token]))} and is {quoted(new.decode([token]))}"
        return None

    def _name(self, token: int) -> str | None:
        name = getattr(self.model, "id_to_piece", None) or getattr(self.model, "id_to_token", None)
        return name(token) if name and 0 <= token < self.size else None


def build_tokenizer(config: TokenizerConfig) -> Tokenizer:
    builders = {
        "NullTokenizer": _null,
        "GPT2BPETokenizer": _gpt2,
        "HuggingFaceTokenizer": _hugging_face,
        "TikTokenizer": _tiktoken,
    }
    return builders.get(config.tokenizer_type, _sentencepiece)(config)


def _needed(config: TokenizerConfig, name: str) -> Any:
    value = getattr(config, name)
    if value is None or value == "":
        raise UserError(
            f"--tokenizer-type {config.tokenizer_type} needs {option(name)}. Give it, or choose another "
            "type; for bare token ids, that is --tokenizer-type NullTokenizer --vocab-size N."
        )
    return value


def _file(config: TokenizerConfig, name: str) -> Path:
    path = Path(_needed(config, name))
    if not os.path.isfile(path):
        raise UserError(f"{option(name)} {path}: there is no such file. Check the path and its permissions.")
    return path


@contextmanager
def _reading(source: str, kind: str) -> Iterator[None]:
    """The libraries report a bad file with every type of exception, the bare one included."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{source} is not {kind} ({summary(error)}). Check the file and --tokenizer-type.") from None


def _json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8-sig"))


def _null(config: TokenizerConfig) -> Tokenizer:
    given = _needed(config, "vocab_size")
    eod = given - 1 if config.null_tokenizer_eod_id is None else config.null_tokenizer_eod_id
    size = max(given, eod + 1)  # older releases put the end of document after the last id

    def encode(text: str) -> list[int]:
        try:
            ids = list(map(int, text.split()))
        except ValueError:
            raise ValueError("NullTokenizer takes decimal ids with spaces between; check --tokenizer-type") from None
        if ids and not 0 <= min(ids) <= max(ids) < size:
            raise ValueError(f"id {min(ids) if min(ids) < 0 else max(ids)} is outside --vocab-size {given}")
        return ids

    pad = config.null_tokenizer_pad_id
    return Tokenizer(size, eod, None if pad in (-1, eod) else pad, encode, lambda ids: " ".join(map(str, ids)))


def _sentencepiece(config: TokenizerConfig) -> Tokenizer:
    import sentencepiece

    path = _file(config, "tokenizer_model")
    with _reading(f"--tokenizer-model {path}", "a SentencePiece model"):
        model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    if model.eos_id() < 0:
        raise UserError(
            f"--tokenizer-model {path} has no end-of-sequence piece to end documents with. Train it with one."
        )
    pad = None if model.pad_id() in (-1, model.eos_id()) else model.pad_id()
    return Tokenizer(model.get_piece_size(), model.eos_id(), pad, model.encode, model.decode, (path,), model=model)


def _wrap(model: Any, eod: int, pad: int | None, specials: bool, files: Sequence[Path]) -> Tokenizer:
    from tokenizers.models import BPE

    # A tokenizer.json may carry the settings of its last use, and would then cut every document short.
    model.no_truncation()
    model.no_padding()

    def encode(text: str) -> list[int]:
        try:  # only the batch call has a form that skips character offsets
            return model.encode_batch_fast([text], add_special_tokens=specials)[0].ids
        except Exception as error:  # the bare one, for a word that a model without an unknown token lacks
            raise ValueError(f"the tokenizer cannot take it: {error}") from None

    size = max(model.get_vocab(with_added_tokens=True).values()) + 1
    spell = partial(model.decode, skip_special_tokens=False)
    return Tokenizer(size, eod, pad, encode, spell, tuple(files), isinstance(model.model, BPE), model)


def _gpt2(config: TokenizerConfig) -> Tokenizer:
    vocab, merges = _file(config, "vocab_file"), _file(config, "merge_file")
    with _reading(f"--vocab-file {vocab} with --merge-file {merges}", "a GPT-2 vocabulary with its merges"):
        model = as_class("GPT2Tokenizer", read_pair(vocab, merges))
    model.add_special_tokens([END_OF_TEXT])
    return _wrap(model, model.token_to_id(END_OF_TEXT), None, False, (vocab, merges))


def _hugging_face_file(source: str, name: str) -> Path | None:
    """The file of that name in a folder, beside a file, or in a repository on the hub."""
    if Path(source).exists():
        path = (Path(source) if Path(source).is_dir() else Path(source).parent) / name
        return path if path.is_file() else None
    if (repository := hub_name(source)) is None:
        advice = hub_advice(source, ownerless=True)
        raise UserError(f"--tokenizer-model {source} is no folder or file. Check the path.{advice}")
    return once_a_node((repository, name), partial(_hub_file, repository, name))


def _hub_file(source: str, name: str, cached: bool) -> Path | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(source, name, local_files_only=cached))
    except Exception as error:
        # Without the hub, a file may exist and not be cached; going on without it could change the end of document.
        # The cache remembers which files do not exist, and the map of special tokens only repeats the configuration.
        unknown = isinstance(error, LocalEntryNotFoundError) and try_to_load_from_cache(source, name) is None
        if isinstance(error, EntryNotFoundError) and (
            not unknown or name in ("special_tokens_map.json", "added_tokens.json")
        ):
            return None
        raise UserError(
            f"For --tokenizer-model {source}, the Hugging Face hub did not give its "
            f"{name} ({type(error).__name__}). Check the name; a gated model needs HF_TOKEN, and a "
            "machine without network needs a downloaded folder."
        ) from None


def read_settings(find: Callable[[str], Path | None]) -> dict[str, Any]:
    """A Hugging Face tokenizer's tokenizer_config.json, with what older releases kept in files beside it."""
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if path := find(name):
            settings |= {key: value for key, value in _json(path).items() if value is not None or key not in settings}
    if "added_tokens_decoder" not in settings and (path := find("added_tokens.json")):
        settings["added_tokens_decoder"] = {index: {"content": text} for text, index in _json(path).items()}
    return settings


def text_of(token: Any) -> Any:
    """Settings give a token as its text, or as a record."""
    return token["content"] if isinstance(token, dict) else token


def add_named_tokens(model: Any, settings: dict[str, Any]) -> None:
    """Adds to a `tokenizers.Tokenizer` what its settings name, as `transformers` does."""
    from tokenizers import AddedToken

    known = {added.content for added in model.get_added_tokens_decoder().values()}
    for _, added in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if len(added) > 1 or added["content"] not in known:
            model.add_tokens([AddedToken(**added)])
        known.add(added["content"])
    named = [settings.get(f"{role}_token") for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    for more in (settings.get(key) or [] for key in ("additional_special_tokens", "extra_special_tokens")):
        named += more.values() if isinstance(more, dict) else more
    model.add_special_tokens([name for name in map(text_of, named) if name and name not in known])


def _class_of(settings: dict[str, Any], family: dict[str, Any], source: str) -> str:
    """Names the class that `transformers` makes of a vocab.json and a merges.txt.

    `family` is the model's config.json.
    """
    named, model_type = settings.get("tokenizer_class") or family.get("tokenizer_class"), family.get("model_type") or ""
    if model_type == "qwen2" or (model_type.startswith("qwen") and not named):
        return "Qwen2Tokenizer"
    if not named and model_type not in ("", "gpt2", "llama", "mistral", "mixtral"):
        named = f"the tokenizer of model_type {model_type}"
    name = {"PreTrainedTokenizerFast": "GPT2Tokenizer"}.get(named or "", named or "GPT2Tokenizer").removesuffix("Fast")
    if name not in CLASSES:
        raise UserError(
            f"--tokenizer-model {source} has no tokenizer.json, and its vocab.json does not say how {named} cuts text "
            f"into words (we know {' and '.join(CLASSES)}). Save it once with transformers' save_pretrained."
        )
    return name


def _from_pieces(path: Path, settings: dict[str, Any], source: str) -> Any:
    """Converts a folder's tokenizer.model, and adds its special tokens to the folder's `settings`."""
    import sentencepiece

    from megatron.data.conversions import as_llama

    named = (settings.get("tokenizer_class") or "LlamaTokenizer").removesuffix("Fast")
    if named != "LlamaTokenizer":  # another class may move the ids, or add tokens around each text
        raise UserError(
            f"--tokenizer-model {source} has no tokenizer.json, and its tokenizer.model does not say what {named} "
            "makes of it (we know LlamaTokenizer). Save it once with transformers' save_pretrained."
        )
    processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
    for role, index in {"bos": processor.bos_id(), "eos": processor.eos_id(), "unk": processor.unk_id()}.items():
        if index >= 0:
            settings.setdefault(f"{role}_token", processor.id_to_piece(index))
    return as_llama(processor, settings.get("add_prefix_space") is not False, bool(settings.get("legacy")))


def _hugging_face(config: TokenizerConfig) -> Tokenizer:
    import tokenizers

    source = _needed(config, "tokenizer_model")
    model: Any
    files = [Path(source)] if os.path.isfile(source) else []

    def find(name: str) -> Path | None:
        path = _hugging_face_file(source, name)
        files.extend([path] if path else [])
        return path

    with _reading(f"--tokenizer-model {source}", "a Hugging Face tokenizer"):
        whole = files[0] if files else find("tokenizer.json")
        pair = [] if whole else [path for name in ("vocab.json", "merges.txt") if (path := find(name))]
        pieces = None if whole or len(pair) == 2 else find("tokenizer.model")
        if not (whole or pieces or len(pair) == 2):
            raise UserError(
                f"--tokenizer-model {source} has no tokenizer.json. Save it once with transformers' save_pretrained."
            )
        settings = read_settings(find)
        if whole:
            model = tokenizers.Tokenizer.from_str(whole.read_text(encoding="utf-8-sig"))
        elif pieces:
            model = _from_pieces(pieces, settings, source)
        else:
            family = _hugging_face_file(source, "config.json")
            settings["tokenizer_class"] = kind = _class_of(settings, _json(family) if family else {}, source)
            model = as_class(kind, read_pair(*pair), bool(settings.get("add_prefix_space")))
        usual = [name for name in USUAL_ENDS if model.token_to_id(name) is not None]
        if settings.get("eos_token") is None and len(usual) != 1:
            raise UserError(
                f"--tokenizer-model {source} does not say which token ends a document. "
                'Put a tokenizer_config.json with {"eos_token": "..."} beside its tokenizer.json.'
            )
        settings["eos_token"] = settings.get("eos_token") or usual[0]
        add_named_tokens(model, settings)
        model.encode_special_tokens = bool(settings.get("split_special_tokens"))
        eos, bos, unk, pad = (text_of(settings.get(f"{role}_token")) for role in ("eos", "bos", "unk", "pad"))
        first = [bos or eos] if settings.get("add_bos_token") else []
        last = [eos] if settings.get("add_eos_token") else []
        if not whole and (first or last):
            marks = [(name, model.token_to_id(name)) for name in {*first, *last}]
            model.post_processor = tokenizers.processors.TemplateProcessing([*first, "$A", *last], special_tokens=marks)
    pad_id = model.token_to_id(pad) if pad and pad not in (eos, bos, unk) else None
    specials = not config.tokenizer_hf_no_include_special_tokens
    return replace(_wrap(model, model.token_to_id(eos), pad_id, specials, files), settings=settings)


def _tiktoken(config: TokenizerConfig) -> Tokenizer:
    try:
        import tiktoken
    except ImportError:
        raise UserError("TikTokenizer needs tiktoken: pip install 'megatron-domino[tiktoken]'.") from None

    path, pattern = _file(config, "tokenizer_model"), _needed(config, "tiktoken_pattern")
    reserved = config.tiktoken_num_special_tokens
    with _reading(f"--tokenizer-model {path}", "a JSON list of tiktoken ranks"):
        entries = _json(path)
        size = config.vocab_size or min(2**17, reserved + len(entries))
        if not reserved + 256 <= size <= reserved + len(entries):
            raise UserError(
                f"--vocab-size {size} does not fit {path}: with {reserved} special tokens, "
                f"it must be from {reserved + 256} to {reserved + len(entries)}."
            )
        ranks = {
            base64.b64decode(entry["token_bytes"]): reserved + entry["rank"] for entry in entries[: size - reserved]
        }
        if list(ranks.values()) != list(range(reserved, size)) or any(bytes([b]) not in ranks for b in range(256)):
            raise ValueError("the ranks must count from 0, differ, and include every byte")
        names = [*TIKTOKEN_SPECIALS, *(f"<SPECIAL_{i}>" for i in range(len(TIKTOKEN_SPECIALS), reserved))]
        specials = {name: i for i, name in enumerate(names[:reserved])}
        model = tiktoken.Encoding(
            path.stem, pat_str=TIKTOKEN_PATTERNS[pattern], mergeable_ranks=ranks, special_tokens=specials
        )
    encode = partial(model.encode, allowed_special="all")
    return Tokenizer(size, specials["</s>"], specials.get("<pad>"), encode, model.decode, (path,), model=model)
