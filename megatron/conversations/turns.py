"""Finds the assistant's turns in the text that a chat template makes of a whole conversation.

A template may say where they are, with {% generation %} blocks. Most do not, and a turn cannot be rendered alone, since
its text may depend on what follows it. So we render the conversation once more, with a marker at the end of the message
before each turn and at the start of the message after it. Between the markers, the turn starts after the generation
prompt, and ends with the last token that closes turns. Without the markers the two texts must be equal.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from os.path import commonprefix

from megatron.conversations.formats import Conversation, Message, is_trained
from megatron.conversations.template import BLOCK_END, BLOCK_START, Template
from megatron.data.tokenizers import Tokenizer

Span = tuple[int, int]  # of characters
MARKER = re.compile(r"5f0c9e7a(\w+?)X7a9e")  # letters and digits, which no filter escapes or trims
UNCLEAR = "the chat template drops, moves or rewrites messages, so the assistant's turns cannot be told from the others"
# A conversation that shows how a template closes turns.
QUESTION, ANSWER, NEXT_QUESTION, LAST_ANSWER = "Which colour?", "Light blue.", "And the size?", "Rather small."
PROBE: list[Message] = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, (QUESTION, ANSWER, NEXT_QUESTION, LAST_ANSWER))
]
PROBE_CALL = {"type": "function", "id": "call00001", "function": {"name": "look_up", "arguments": {"word": "blue"}}}


def _marker(name: str) -> str:
    return f"5f0c9e7a{name}X7a9e"


def _marker_places(marked: str, text: str) -> list[tuple[str, int]]:
    """Returns each marker's name, and its place in `text`, which is the same conversation rendered without them."""
    pieces = MARKER.split(marked)
    if "".join(pieces[::2]) != text:
        raise ValueError(UNCLEAR)
    places, at = [], 0
    for before, name in zip(pieces[::2], pieces[1::2]):
        at += len(before)
        places.append((name, at))
    return places


class TurnFinder:
    """Tries the template on a conversation of its own, and raises ValueError if it cannot find the turns there."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self.template, self._tokenizer = template, tokenizer
        end_of_text = tokenizer.decode([tokenizer.eod])
        added = tokenizer.model.get_added_tokens_decoder().values()
        names = sorted({end_of_text, *(token.content for token in added if token.special)}, key=len, reverse=True)
        special = re.compile("|".join(map(re.escape, names)))

        text = template.render(Conversation(PROBE))
        between = special.findall(text.partition(ANSWER)[2].partition(NEXT_QUESTION)[0])[:1]
        last = special.findall(text.partition(LAST_ANSWER)[2])[:1]
        after_call: list[str] = []
        with suppress(ValueError):  # not every template takes tools
            call = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}
            after_call = special.findall(template.render(Conversation([PROBE[0], call])).partition("look_up")[2])[-1:]
        # Sampling stops at these. An earlier turn may close with a token that also stands inside a turn.
        self.stop_tokens = {end_of_text, *(last or between), *after_call}
        # GLM ends an answer with the token that opens the next question, so its last answer has no end.
        self.missing_end = between[0] if between and not last and not template.has_generation_blocks else ""
        closers = {end_of_text, *last} if template.has_generation_blocks else {*self.stop_tokens, *between}
        self._closer = re.compile(rf"\s*(?:{'|'.join(map(re.escape, sorted(closers)))})")

        turns = [text[start:end] for start, end in self.spans(Conversation(PROBE), text)]
        if [message["content"] in "".join(turns) for message in PROBE] != [False, True, False, True]:
            raise ValueError(UNCLEAR)

    def spans(self, conversation: Conversation, text: str) -> list[Span]:
        """Returns the stretches to train of `text`, which is the conversation as the template renders it."""
        find = self._by_blocks if self.template.has_generation_blocks else self._by_neighbours
        spans = list(find(conversation, text))
        calls = [call for each in filter(is_trained, conversation.messages) for call in each.get("tool_calls", ())]
        for name in (call["function"]["name"] for call in calls):
            if not any(name in text[start:end] for start, end in spans):
                raise ValueError(f"the chat template leaves out the call of the tool {name!r}")
        return spans

    def _by_blocks(self, conversation: Conversation, text: str) -> Iterator[Span]:
        markers = {BLOCK_START: _marker("start"), BLOCK_END: _marker("end")}
        places = _marker_places(self.template.render(conversation, prompting=False, **markers), text)
        if [name for name, _ in places] != ["start", "end"] * (len(places) // 2):
            raise ValueError(UNCLEAR)
        blocks = [(start, end) for (_, start), (_, end) in zip(places[::2], places[1::2])]
        wanted = [is_trained(message) for message in conversation.messages if message["role"] == "assistant"]
        if not all(wanted):
            if len(blocks) != len(wanted):
                raise ValueError("some turns are not to be trained, but the template has not one block for each turn")
            blocks = [block for block, is_wanted in zip(blocks, wanted) if is_wanted]
        for start, end in blocks:
            closer = self._closer.match(text, end)  # a block may stop just short of it
            yield start, closer.end() if closer else end

    def _by_neighbours(self, conversation: Conversation, text: str) -> Iterator[Span]:
        messages = [dict(message) for message in conversation.messages]
        turns = list(_turns(messages))
        for turn in turns:
            content = messages[turn.start - 1]["content"]
            at = len(content.rstrip())  # templates trim the space around a message
            messages[turn.start - 1]["content"] = content[:at] + _marker(f"before{turn.start}") + content[at:]
            if turn.stop < len(messages):
                content = messages[turn.stop]["content"]
                at = len(content) - len(content.lstrip())
                messages[turn.stop]["content"] = content[:at] + _marker(f"after{turn.start}") + content[at:]
        found = _marker_places(self.template.render(replace(conversation, messages=messages)), text)
        expected = MARKER.findall("".join(message["content"] for message in messages))
        if [name for name, _ in found] != expected:
            raise ValueError(UNCLEAR)

        places = dict(found)
        # What follows the marker when an answer is asked for depends on the marked message's role and closing space.
        prompts: dict[tuple[str, str], str] = {}
        for turn in turns:
            marker, question = _marker(f"before{turn.start}"), messages[turn.start - 1]
            kind = question["role"], question["content"].partition(marker)[2]
            if kind not in prompts:
                asking = self.template.render(replace(conversation, messages=messages[: turn.start]), prompting=True)
                prompts[kind] = asking.partition(marker)[2]
            start, limit = places[f"before{turn.start}"], places.get(f"after{turn.start}", len(text))
            start += self._shared_length(prompts[kind], text[start:limit])
            ends = [closer.end() for closer in self._closer.finditer(text, start, limit)]
            if not ends and turn.stop < len(messages):
                raise ValueError(
                    "no special token, such as {{ eos_token }}, ends the assistant's turn, so a model would not learn "
                    "to stop"
                )
            yield start, ends[-1] if ends else limit

    def _shared_length(self, prompt: str, text: str) -> int:
        """Returns how much of the generation prompt `text` starts with, in whole tokens.

        A prompt may open the reasoning, which earlier turns leave out.
        """
        shared = len(commonprefix([prompt, text]))  # noqa: RUF071
        if shared == len(prompt):
            return shared
        offsets = self._tokenizer.model.encode(prompt, add_special_tokens=False).offsets
        return max((end for _, end in offsets if end <= shared), default=0)


def _turns(messages: list[Message]) -> Iterator[range]:
    """Yields each run of the assistant's messages that is trained. A greeting that opens a conversation is not."""
    for _, group in groupby(range(len(messages)), lambda index: messages[index]["role"] == "assistant"):
        indices = list(group)
        trained = [is_trained(messages[index]) for index in indices]
        if any(trained) and not all(trained):
            raise ValueError("the assistant's messages in a row are one turn, so all or none of them must be trained")
        if all(trained) and indices[0] > 0:
            yield range(indices[0], indices[-1] + 1)
