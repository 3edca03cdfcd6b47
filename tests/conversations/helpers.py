"""A small tokenizer, a tiny model and conversations to tune it on."""

import json
import random
from functools import cache
from importlib.metadata import distribution
from itertools import groupby

import tokenizers

from megatron.config import parse
from megatron.config.data import ChatConfig, TokenizerConfig
from megatron.conversations.chat import Chat, ChatSettings
from megatron.conversations.formats import conversation_of
from megatron.conversations.parts import Conversations
from megatron.data.tokenizers import build_tokenizer
from megatron.spec.timetable import Timetable
from tests.checkpoint.runs import words

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = """<s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> <start_of_turn> <end_of_turn>
    <|start|> <|end|> <|message|> <|channel|> <|return|> <|call|> <SPECIAL_10> <SPECIAL_11> <SPECIAL_12>"""
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "one", "two"]


def published(name):
    """A model's own template, as its publisher wrote it. Hugging Face's TRL (Apache-2.0) has copies in its package."""
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


@cache
def _tokenizer_json():
    """It adds a BOS to every text, which a conversation must not get twice."""
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=SPECIAL.split(), initial_alphabet=alphabet, show_progress=False
    )
    model.train_from_iterator(["user", "assistant", "system", "\n\n", " ".join(WORDS * 2), *WORDS], trainer)
    model.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    model.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return model.to_str()


def write_tokenizer(folder, template=CHATML, **settings):
    """Its pad token is its end token."""
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(_tokenizer_json())
    roles = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    kind = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles | kind | settings))
    return folder


def chat_of(folder, flags=None, date="2025-01-31"):
    config = TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(folder))
    tokenizer = build_tokenizer(config)
    return Chat(ChatSettings.of(flags or ChatConfig(), config, tokenizer, date), tokenizer)


def trained_texts(chat, record):
    ids, trained = chat.example(conversation_of(record))
    stretches = groupby(zip(ids, trained), lambda token: token[1])
    return [chat.tokenizer.decode([token for token, _ in each]) for wanted, each in stretches if wanted]


def talk(*texts):
    """A record in which the user and the assistant take turns."""
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]}


def random_talks(count, seed=0):
    rng = random.Random(seed)
    return [
        talk(*(" ".join(rng.choices(WORDS, k=rng.randint(1, 6))) for _ in range(rng.choice([2, 2, 4]))))
        for _ in range(count)
    ]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def job_flags(tokenizer):
    return (
        "--num-layers 2 --hidden-size 32 --num-attention-heads 2 --max-position-embeddings 48 --seq-length 48 --sft "
        "--lr 0.01 --workers 1 --tokenizer-type HuggingFaceTokenizer --tokenizer-model",
        tokenizer,
    )


def prepared(tokenizer, *flags):
    config = parse(words(*job_flags(tokenizer), "--train-epochs 1", *flags))
    timetable = Timetable(config.run, config.model.seq_length, 1)
    return Conversations(chat_of(tokenizer, config.chat), config.chat, config.data, timetable)
