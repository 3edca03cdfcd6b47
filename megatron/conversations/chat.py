"""Chooses a job's chat template, and turns a conversation into token ids with a flag for each that is trained."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from megatron.checkpoint import tokenizer_files
from megatron.config.data import ChatConfig, TokenizerConfig
from megatron.config.flag import quoted
from megatron.conversations.formats import Conversation, is_trained
from megatron.conversations.template import Template
from megatron.conversations.turns import TurnFinder
from megatron.data.tokenizers import Tokenizer, text_of
from megatron.errors import UserError, explaining

TEMPLATE_FILE, TOOLS_TEMPLATE_FILE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"


def _nemotron(after_question: str, before_answer: str, after_answer: str, cleaning: str) -> str:
    """Builds one of Nemotron's templates. `cleaning` is applied to the system's and the user's text."""
    asked = f"message.content{cleaning}.strip()"
    return (
        "{% for message in messages %}{% if message.role == 'system' %}"
        f"{{{{ '<SPECIAL_10>System\\n' + {asked} + '\\n' }}}}"
        "{% elif message.role == 'user' %}"
        f"{{{{ '<SPECIAL_11>User\\n' + {asked} + {after_question!r} }}}}"
        "{% elif message.role == 'assistant' %}"
        f"{{{{ {before_answer!r} }}}}"
        f"{{% generation %}}{{{{ message.content.strip() + {after_answer!r} }}}}{{% endgeneration %}}"
        "{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {before_answer!r} }}}}{{% endif %}}"
    )


_ASSISTANT = "<SPECIAL_11>Assistant\n"
MEGATRON_FORMATS = {
    "nemotron-h-aligned": _nemotron("\n" + _ASSISTANT, "", "\n", ""),
    "nemotron-nano-v2": _nemotron(
        "\n", _ASSISTANT, "\n<SPECIAL_12>\n", ".replace('/think', '').replace('/no_think', '')"
    ),
    "identity": (
        "{% for message in messages %}{% if message.role == 'assistant' %}"
        "{% generation %}{{ message.content }}{% endgeneration %}"
        "{% else %}{{ message.content }}{% endif %}{% endfor %}"
    ),
}


def given_template(flags: ChatConfig) -> str | None:
    """Returns the template that the flags put in the place of the tokenizer's."""
    if flags.chat_template is None:
        return MEGATRON_FORMATS.get(flags.sft_tokenizer_prompt_format or "")
    if "{{" in flags.chat_template:  # Megatron takes the text itself
        return flags.chat_template
    with explaining(f"Cannot read --chat-template {flags.chat_template}", "Name a file of Jinja."):
        return _text(Path(flags.chat_template).read_bytes(), f"--chat-template {flags.chat_template}")


def with_template(files: dict[str, bytes], flags: ChatConfig) -> dict[str, bytes]:
    """Returns a tokenizer's files with the run's template in place of their own, for sampling and exports to use."""
    if not flags.sft or (template := given_template(flags)) is None:
        return files
    kept = {name: content for name, content in files.items() if name != TOOLS_TEMPLATE_FILE}
    return kept | {TEMPLATE_FILE: template.encode()}


def _text(content: bytes, name: str) -> str:
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeError:
        raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None


@dataclass(frozen=True)
class ChatSettings:
    """The template that the flags and the tokenizer's files choose."""

    template: str
    tools_template: str | None  # some models have a second one, for conversations with tools
    origin: str  # of the template, for messages
    date: str
    megatron_format: str | None

    @classmethod
    def of(cls, flags: ChatConfig, config: TokenizerConfig, tokenizer: Tokenizer, date: str) -> "ChatSettings":
        if config.tokenizer_type != "HuggingFaceTokenizer":
            raise UserError(
                f"Conversations need a tokenizer that knows a template's special tokens, not {config.tokenizer_type}. "
                "Pass --tokenizer-type HuggingFaceTokenizer with --tokenizer-model."
            )
        form = flags.sft_tokenizer_prompt_format
        if (template := given_template(flags)) is not None:
            origin = f"--chat-template {quoted(flags.chat_template)}" if flags.chat_template else f"The format {form}"
            return cls(template, None, origin, date, form)
        origin = f"The chat template of {config.tokenizer_model}"
        files = tokenizer_files.collect(config)
        stored = {"default": TEMPLATE_FILE, "tool_use": TOOLS_TEMPLATE_FILE}
        named = {name: _text(files[file], origin) for name, file in stored.items() if file in files}
        if not named and isinstance(listed := tokenizer.settings.get("chat_template"), list):
            named = {entry["name"]: entry["template"] for entry in listed}
        template = named.get("default") or tokenizer.settings.get("chat_template")
        if not isinstance(template, str):
            raise UserError(
                f"The tokenizer in {config.tokenizer_model} has no chat template, as is usual for a base model. "
                "Give one with --chat-template FILE."
            )
        return cls(template, named.get("tool_use"), origin, date, form)


class Chat:
    """A tokenizer with its template. The methods raise a ValueError that says what is wrong with a conversation."""

    def __init__(self, settings: ChatSettings, tokenizer: Tokenizer) -> None:
        self.settings, self.tokenizer = settings, tokenizer
        names = {key: value for key, value in tokenizer.settings.items() if key.endswith("_token")}
        self._special = {key: text_of(value) for key, value in names.items() if isinstance(value, str | dict)}
        try:
            self._plain, self._with_tools = (
                TurnFinder(Template(source, self._special, settings.date), tokenizer)
                for source in (settings.template, settings.tools_template or settings.template)
            )
        except ValueError as error:
            raise UserError(
                f"{settings.origin} cannot be used: {error}. Correct it, or put {{% generation %}} and "
                "{% endgeneration %} around what is to be trained, and pass the file as --chat-template."
            ) from None

    @property
    def identity(self) -> str:
        """A checksum of all that decides the tokens, wherever the files lie."""
        settings, model = self.settings, self.tokenizer.model
        templates = [settings.template, settings.tools_template or ""]
        date = settings.date if "strftime_now" in "".join(templates) else None
        facts = [model.to_str(), model.encode_special_tokens, self._special, templates, date, settings.megatron_format]
        return xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True).encode())

    @property
    def stop_ids(self) -> set[int]:
        """The tokens that end an answer."""
        return {self.tokenizer.eod, *map(self.tokenizer.model.token_to_id, self._plain.stop_tokens)} - {None}

    def prompt(self, conversation: Conversation) -> list[int]:
        """Returns the ids after which a model answers."""
        return self._encode(self._plain.template.render(conversation, prompting=True)).ids

    def example(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """Returns the conversation's ids, and for each whether it is a label to train."""
        finder = self._with_tools if conversation.tools else self._plain
        text = finder.template.render(conversation)
        spans = [(0, len(text))] if self.settings.megatron_format == "default" else finder.spans(conversation, text)
        last = conversation.messages[-1]
        if spans and is_trained(last) and "tool_calls" not in last and self.settings.megatron_format is None:
            spans.append((len(text), len(text) + len(finder.missing_end)))
            text += finder.missing_end
        encoding = self._encode(text)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        trained = np.zeros(len(starts), bool)
        for start, end in spans:
            trained |= (ends > start) & (starts < end)
        trained[:1] = False  # nothing predicts the first token
        return np.array(encoding.ids, np.uint32), trained

    def _encode(self, text: str) -> Any:
        """The template has written the special tokens, so the tokenizer adds none."""
        try:
            text.encode()
            return self.tokenizer.model.encode(text, add_special_tokens=False)
        except UnicodeEncodeError as error:
            raise ValueError(f"the text holds half a character, {text[error.start]!a}") from None
        except Exception as error:  # the bare one, for a word that a model without an unknown token lacks
            raise ValueError(f"the tokenizer cannot take it: {error}") from None
