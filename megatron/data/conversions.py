"""Our other tokenizers as `tokenizers.Tokenizer`s, the one form that every release of `transformers` opens as it is."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from megatron.data.byte_level import cut_by

Text = TypeVar("Text", str, bytes)
SPACE = "\u2581"
NEVER = -1e4  # the score of a piece that no text spells


def _merges(ranks: Mapping[Text, Any]) -> list[tuple[Text, Text]]:
    """Both libraries join whichever neighbours make the best token, and of two such pairs the left one."""
    splits = (
        (token[:at], token[at:]) for token in sorted(ranks, key=ranks.__getitem__) for at in range(len(token))[:0:-1]
    )
    return [(left, right) for left, right in splits if left in ranks and right in ranks]


def from_sentencepiece(processor: Any) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(processor.serialized_model_proto())
    trainer, kinds = proto.trainer_spec, ModelProto.SentencePiece
    vocab, unknown = {each.piece: index for index, each in enumerate(proto.pieces)}, proto.pieces[processor.unk_id()]
    scores = {each.piece: each.score for each in proto.pieces if each.type == kinds.NORMAL}
    symbols = sorted((each.piece for each in proto.pieces if each.type == kinds.USER_DEFINED), key=len, reverse=True)
    inner: Any
    if trainer.model_type == trainer.UNIGRAM:
        scores |= dict.fromkeys(symbols, 0.0)
        inner = models.Unigram([(p, scores.get(p, NEVER)) for p in vocab], processor.unk_id(), trainer.byte_fallback)
    elif trainer.model_type == trainer.WORD:
        inner = models.WordLevel(vocab, unknown.piece)
    else:  # a model of characters has nothing to merge
        merges = _merges({piece: -score for piece, score in scores.items()})
        options = {"fuse_unk": True, "byte_fallback": trainer.byte_fallback, "ignore_merges": bool(symbols)}
        inner = models.BPE(vocab, merges, unk_token=unknown.piece, **options)
    model = Tokenizer(inner)
    model.normalizer = _normalizer(proto.normalizer_spec, trainer.treat_whitespace_as_suffix)
    if trainer.model_type == trainer.WORD:
        model.pre_tokenizer = pre_tokenizers.Split(SPACE, "merged_with_next")
    elif symbols:  # each is always one token. As an added token it would get a space of its own.
        model.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated")
    model.decoder = _decoder(proto.normalizer_spec.add_dummy_prefix and not trainer.treat_whitespace_as_suffix)
    model.add_special_tokens([each.piece for each in proto.pieces if each.type in (kinds.CONTROL, kinds.UNKNOWN)])
    return model


def as_llama(processor: Any, prefix_space: bool, legacy: bool) -> Any:
    """Returns what `transformers`' LlamaTokenizer makes of a SentencePiece model. It treats a first space otherwise."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model, scheme = from_sentencepiece(processor), "always" if legacy else "first"
    model.normalizer = normalizers.Sequence([])
    model.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme if prefix_space else "never", split=False)
    model.decoder = _decoder(prefix_space)
    pieces = ModelProto.FromString(processor.serialized_model_proto()).pieces
    model.add_tokens([AddedToken(each.piece, normalized=False) for each in pieces if each.type == each.USER_DEFINED])
    return model


def _decoder(strips_space: bool) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=strips_space)])


def _normalizer(spec: Any, space_follows: bool) -> Any:
    """The first space is added here, since the usual Metaspace step leaves it out where the text starts with one."""
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        # This library looks up whole graphemes or single characters, and so misses the rules that join characters.
        joins = [normalizers.NFC()] if "nfkc" in spec.name else []
        steps += [*joins, normalizers.Precompiled(spec.precompiled_charsmap), *joins]
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(rf"\A | *[ {SPACE}]+\z"), "")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Replace(Regex(r"(?<=[\s\S])\z"), " ") if space_follows else normalizers.Prepend(" "))
    if spec.escape_whitespaces:
        steps.append(normalizers.Replace(" ", SPACE))
    return normalizers.Sequence(steps)


def from_tiktoken(encoding: Any, pattern: str) -> Any:
    # GPT-2's alphabet: a byte that prints stands for itself, and the others take the characters from 256 on.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = {byte: 256 + index for index, byte in enumerate(sorted(set(range(256)) - set(printable)))}

    def spelt(token: bytes) -> str:
        return token.decode("latin-1").translate(moved)

    ranks = {spelt(token): encoding.encode_single_token(token) for token in encoding.token_byte_values()}
    specials = {name: encoding.encode_single_token(name) for name in encoding.special_tokens_set}
    model = cut_by(pattern, models.BPE(specials | ranks, _merges(ranks), ignore_merges=True))
    model.add_special_tokens(sorted(specials, key=specials.__getitem__))
    return model


def from_null(size: int, marks: list[int]) -> Any:
    model = Tokenizer(models.WordLevel({str(index): index for index in range(size)}))
    model.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    model.add_special_tokens([AddedToken(str(index), single_word=True) for index in marks if index < size])
    return model
