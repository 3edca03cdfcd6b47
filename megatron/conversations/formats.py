"""Reads one record, in any of the three formats, as the messages that a chat template takes.

Everything here raises a ValueError that says what is wrong with the record.
"""

import json
import reprlib
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

Message = dict[str, Any]
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "function_call": "assistant"},
    **{"observation": "tool", "function": "tool", "ipython": "tool"},
}
REASONING = ("reasoning_content", "thinking", "reasoning")  # templates read one of the first two


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as enable_thinking

    def cut_at_system_messages(self) -> list["Conversation"]:
        """Returns the conversations of a line of Megatron's, where each system message starts a new one."""
        starts = [index for index, message in enumerate(self.messages) if index == 0 or message["role"] == "system"]
        return [replace(self, messages=self.messages[a:b]) for a, b in pairwise([*starts, len(self.messages)])]


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def conversation_of(record: dict[str, Any]) -> Conversation:
    record = _present(record)
    if key := next((key for key in ("messages", "conversations") if key in record), None):
        messages = _messages(record[key], key)
    elif "prompt" in record and "completion" in record:
        prompt = [message | {"weight": 0} for message in _side(record, "prompt", "user")]
        messages = prompt + _side(record, "completion", "assistant")
    else:
        raise ValueError(
            "a conversation needs the key 'messages', or 'conversations', or 'prompt' with 'completion', "
            f"and this has {reprlib.repr(list(record))}"
        )
    if record.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(record["system"], "'system'")})
    tools = _decoded(record.get("tools") or [], "'tools'")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"'tools' must be a list of objects, not {reprlib.repr(tools)}")
    variables = record.get("chat_template_kwargs", {})
    if not isinstance(variables, dict):
        raise ValueError(f"'chat_template_kwargs' must be an object, not {reprlib.repr(variables)}")
    return Conversation(messages, tools or None, variables)


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the nulls, which a template would print as "None"."""
    return {key: value for key, value in fields.items() if value is not None}


def _decoded(value: Any, name: str) -> Any:
    """Tables and OpenAI's format keep nested values as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (json.JSONDecodeError, RecursionError):
        raise ValueError(f"{name} is text that is not valid JSON: {reprlib.repr(value)}") from None


def _side(record: dict[str, Any], key: str, role: str) -> list[Message]:
    value = record[key]
    return _messages([{"role": role, "content": value}] if isinstance(value, str) else value, key)


def _messages(value: Any, key: str) -> list[Message]:
    items = _decoded(value, repr(key))
    if not isinstance(items, list) or not items:
        raise ValueError(f"{key!r} must be a list of one or more messages, not {reprlib.repr(items)}")
    return [_message(item, f"message {number} of {key!r}") for number, item in enumerate(items, 1)]


def _message(item: Any, name: str) -> Message:
    if not isinstance(item, dict):
        raise ValueError(f"{name} must be an object, not {reprlib.repr(item)}")
    message = _present(item)
    speaker = str(message.pop("from", message.get("role"))).strip().lower()
    if speaker not in ROLES:
        raise ValueError(f"{name} has the role {reprlib.repr(speaker)}; the roles are system, user, assistant and tool")
    content = message.pop("value", message.get("content"))
    if speaker == "function_call":  # ShareGPT's
        message["tool_calls"], content = _decoded(content, name), ""
    if calls := _decoded(message.pop("tool_calls", None) or [], f"'tool_calls' of {name}"):
        message["tool_calls"] = [_tool_call(call, name) for call in (calls if isinstance(calls, list) else [calls])]
    elif content is None:
        raise ValueError(f"{name} has no 'content', only {reprlib.repr(list(_present(item)))}")
    if key := next((key for key in REASONING if key in message), None):
        message |= dict.fromkeys(REASONING[:2], _text(message[key], f"{key!r} of {name}"))
    if message.get("loss") is False:  # ms-swift's spelling
        message["weight"] = 0
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"'weight' of {name} must be 0 or 1, not {reprlib.repr(message['weight'])}")
    return message | {"role": ROLES[speaker], "content": "" if content is None else _text(content, name)}


def _text(value: Any, name: str) -> str:
    """Joins a list of text parts, since some templates print such a list and others drop it."""
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        return "".join(part["text"] for part in value)
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text, not {reprlib.repr(value)}")
    return value


def _tool_call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call of {name} needs a 'name' and 'arguments', and is {reprlib.repr(call)}")
    arguments = _decoded(function.get("arguments") or {}, f"'arguments' of {name}")
    around = call if "function" in call else {}
    return {"type": "function", **around, "function": function | {"arguments": arguments}}
