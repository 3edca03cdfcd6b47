"""The training tokenizer as files that `AutoTokenizer` opens, checked against it on sample text.

`transformers` 5 builds a tokenizer anew from its vocabulary wherever a class is named, and the result can give other
ids. So a whole tokenizer.json is written, under the generic class unless the named one builds just the same.
"""

import json
import random
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from megatron.checkpoint.files import reading
from megatron.checkpoint.tokenizer_files import settings_folder
from megatron.config.data import TokenizerConfig
from megatron.data.byte_level import CLASSES, as_class
from megatron.data.tokenizers import END_OF_TEXT, TIKTOKEN_PATTERNS, Tokenizer, add_named_tokens, read_settings, text_of

GENERIC = "PreTrainedTokenizerFast"
# Settings that would make `transformers` cut text in a way that training did not, or look for files that are not there.
DROPPED = ("auto_map", "fix_mistral_regex", "fast_tokenizer_files", "tokenizer_file")
SAMPLES = (
    "The quick brown fox doesn't jump over 12,345 lazy dogs.",
    " a space first, and  two between ",
    "def f(x):\n\tif x:\r\n        return [x ** 2]  # \ufb01n\n\n",
    "Größe, naïve, cafe\u0301; Ελλάδα; Привет, мир; שלום; مرحبا بالعالم",
    "日本語のテキスト。中文 한국어 नमस्ते दुनिया สวัสดี 🙂",
    "",
)
DRAWN_SAMPLES = 300  # more, each of a few tokens of the vocabulary


@dataclass
class Exported:
    model: Any  # a tokenizers.Tokenizer
    settings: dict[str, Any]
    warnings: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # the ways in which `AutoTokenizer` would give other ids

    @property
    def bos(self) -> int | None:
        token = text_of(self.settings["bos_token"])
        return self.model.token_to_id(token) if token else None

    def survives(self, name: str | None) -> bool:
        """Says whether that class, which keeps only the vocabulary, builds the same tokenizer."""
        from tokenizers import Tokenizer as Whole
        from tokenizers.models import BPE

        def steps(model: Any) -> str:
            bare = Whole(BPE())
            bare.normalizer, bare.pre_tokenizer = model.normalizer, model.pre_tokenizer
            return bare.to_str().replace('"trim_offsets":false', '"trim_offsets":true')

        if name is None:
            return True
        bpe, options = (
            self.model.model,
            ("byte_fallback", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"),
        )
        plain = name in CLASSES and isinstance(bpe, BPE) and not any(getattr(bpe, option) for option in options)
        return plain and steps(self.model) == steps(as_class(name, BPE(), self.settings["add_prefix_space"]))

    def files(self, carried: Mapping[str, bytes]) -> dict[str, bytes]:
        """`carried` are the tokenizer's own files. The two that older releases keep settings in are merged."""
        merged = ("special_tokens_map.json", "added_tokens.json", "tiktoken.json")
        return {name: content for name, content in carried.items() if name not in merged} | {
            "tokenizer.json": self.model.to_str().encode(),
            "tokenizer_config.json": json.dumps(self.settings, indent=2).encode() + b"\n",
        }


def export_tokenizer(config: TokenizerConfig, built: Tokenizer, rows: int, chats: bool) -> Exported:
    """`rows` is the embedding's. `chats` tells of a chat template in a file of its own."""
    model, settings, warnings = _converted(config, built), dict(built.settings), []
    if not settings and (folder := settings_folder(config)):
        with reading(folder):
            settings = read_settings(lambda name: folder / name if (folder / name).is_file() else None)
            for token in settings.get("added_tokens_decoder", {}).values():
                token["normalized"] = False  # or it would count only after a space, which SentencePiece puts first
            add_named_tokens(model, settings)
        wanted = {text_of(token): int(index) for index, token in settings.get("added_tokens_decoder", {}).items()}
        if model.get_vocab_size() > rows or any(model.token_to_id(text) != index for text, index in wanted.items()):
            model, settings = _converted(config, built), {}
            warnings.append(f"the settings in {folder} are left out: they add tokens that this model does not have")
    settings = {key: value for key, value in settings.items() if key not in DROPPED}
    if config.tokenizer_type != "HuggingFaceTokenizer":  # the one type that has read it
        settings.pop("split_special_tokens", None)
    if (earlier := text_of(settings.get("eos_token"))) != (end := model.id_to_token(built.eod)):
        warnings += [f"eos_token changes from {earlier} to {end}, which ended documents in training"] if earlier else []
        settings["eos_token"] = end
    if built.pad is not None:
        settings.setdefault("pad_token", model.id_to_token(built.pad))
    named = str(settings.get("tokenizer_class") or "GPT2Tokenizer").removesuffix("Fast")
    roles = dict.fromkeys(CLASSES.get(named, ()), END_OF_TEXT) if config.tokenizer_type != "TikTokenizer" else {}
    if hasattr(built.model, "bos_id"):
        ids = {"bos": built.model.bos_id(), "unk": built.model.unk_id()}
        roles = {role: model.id_to_token(index) for role, index in ids.items() if index >= 0}
        # SentencePiece takes "</s>" in a text for its letters. A chat template needs it to be the token.
        settings["split_special_tokens"] = not (chats or settings.get("chat_template"))
    for role in ("bos", "unk", "pad"):  # null too, or a class would add a token of its own
        token = roles.get(role, {"bos": "<s>", "unk": "<unk>"}.get(role) if config.tiktoken_pattern else None)
        settings.setdefault(f"{role}_token", token if token and model.token_to_id(token) is not None else None)
    if not built.encode("") and (
        model.encode("").ids or settings.get("add_bos_token") or settings.get("add_eos_token")
    ):
        model.post_processor = None
        settings |= {"add_bos_token": False, "add_eos_token": False}
    settings["add_prefix_space"] = bool(getattr(model.pre_tokenizer, "add_prefix_space", False))
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    added = model.get_added_tokens_decoder().items()
    settings["added_tokens_decoder"] = {str(index): token.__getstate__() for index, token in sorted(added)}
    exported = Exported(model, settings, warnings)
    settings["tokenizer_class"] = (settings.get("tokenizer_class") or named) if exported.survives(named) else GENERIC
    if config.tokenizer_type == "NullTokenizer":
        warnings.append("NullTokenizer reads decimal ids. To export the tokenizer that made the data, give its flags")
    else:
        exported.faults += _disagreements(exported, built, config)
    return exported


def _converted(config: TokenizerConfig, built: Tokenizer) -> Any:
    from megatron.data import conversions

    match config.tokenizer_type:
        case "NullTokenizer":
            return conversions.from_null(built.size, [index for index in (built.eod, built.pad) if index is not None])
        case "GPT2BPETokenizer" | "HuggingFaceTokenizer":
            return built.model.from_str(built.model.to_str())
        case "TikTokenizer":
            return conversions.from_tiktoken(built.model, TIKTOKEN_PATTERNS[config.tiktoken_pattern or ""])
        case _:
            return conversions.from_sentencepiece(built.model)


def _disagreements(exported: Exported, built: Tokenizer, config: TokenizerConfig) -> list[str]:
    draw, special = random.Random(0), exported.model.get_added_tokens_decoder()
    ordinary = [index for index in range(built.size) if index not in special] or [0]
    drawn = [built.decode(draw.choices(ordinary, k=8)) for _ in range(DRAWN_SAMPLES)]
    texts = [*SAMPLES, *drawn, *(sign * count for sign in " .-=*0" for count in (3, 5, 7, 13))]
    exported.model.encode_special_tokens = as_letters = exported.settings.get("split_special_tokens", False)
    texts += [f"a {exported.model.id_to_token(built.eod)} b"] if as_letters else []
    ids = {}
    for text in texts:
        with suppress(ValueError):  # training could not take this text either
            trained = built.encode(text)
            ids[text] = (exported.model.encode(text).ids, trained)
    if hasattr(built.model, "bos_id") and type(exported.model.model).__name__ == "Unigram":
        return [
            "tokenizer.json sums a unigram model's scores in 64 bits, and SentencePiece in 32, so where two cuts of a "
            'text tie, as in a run like "=====", it may give other ids than training'
        ]
    if wrong := [text for text, (new, old) in ids.items() if new != old]:
        return [
            f"tokenizer.json cannot copy this {config.tokenizer_type}: it gives other ids than training for "
            f"{len(wrong)} of {len(ids)} sample texts, such as {min(wrong, key=len)!r}"
        ]
    return []
