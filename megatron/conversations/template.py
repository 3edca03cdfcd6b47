"""Renders a chat template as transformers does. A template is a stranger's program, so it runs in Jinja's sandbox."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megatron.conversations.formats import Conversation
from megatron.errors import summary

# The template prints these two variables around each {% generation %} block. They are empty unless they are given.
BLOCK_START, BLOCK_END = "generation_block_start", "generation_block_end"


class _GenerationBlocks(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        start, end = (nodes.Output([nodes.Name(name, "load")]) for name in (BLOCK_START, BLOCK_END))
        return nodes.Scope([start, *body, end]).set_lineno(line)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts the keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class Template:
    def __init__(self, source: str, special_tokens: Mapping[str, str], date: str) -> None:
        """`date` is the day that the template takes for today, as 2025-01-31. A mistake in it raises ValueError."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, loopcontrols]
        )
        today = datetime.fromisoformat(date)
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise, strftime_now=lambda form: today.strftime(form))
        try:
            tree = environment.parse(source)
            self.has_generation_blocks = any(name.name == BLOCK_START for name in tree.find_all(nodes.Name))
            self._compiled = environment.from_string(tree, dict(special_tokens))
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"its line {error.lineno} is not valid Jinja ({error.message})") from None

    def render(self, conversation: Conversation, *, prompting: bool = False, **variables: str) -> str:
        """Returns the conversation's text. With `prompting`, it ends where the assistant's next answer would start."""
        given = {"messages": conversation.messages, "tools": conversation.tools, "add_generation_prompt": prompting}
        try:
            return self._compiled.render({"documents": None} | conversation.variables | given | variables)
        except Exception as error:  # a template can raise whatever Python can
            raise ValueError(f"the chat template fails ({summary(error)})") from None
