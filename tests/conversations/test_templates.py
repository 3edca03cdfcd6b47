"""The tokens are transformers', and only the assistant's turns are trained."""

import datetime

import pytest
import transformers

from megatron.config.data import ChatConfig
from megatron.conversations.formats import conversation_of
from megatron.errors import UserError
from tests.conversations.helpers import CHATML, chat_of, published, talk, trained_texts, write_tokenizer

TALK = {
    "messages": [{"role": "system", "content": "Be brief."}, *talk(" Hi é ", "<b>One", "Hi\n", "Two 🐈")["messages"]]
}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "<Adds>", "parameters": {"properties": {}}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
WITH_TOOLS = {
    "tools": TOOLS,
    "messages": [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "Two", "reasoning_content": "Early"},
        {"role": "user", "content": "Sure?"},
        {"role": "assistant", "content": "Yes", "reasoning_content": "Late"},
    ],
}
FINAL = "<|channel|>final<|message|>"
LLAMA = ["<b>One<|eot_id|>", "Two 🐈<|eot_id|>"]
LLAMA_TOOLS = ['{"name": "add", "parameters": {"a": 1}}<|eot_id|>', "Two<|eot_id|>", "Yes<|eot_id|>"]
QWEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'


@pytest.mark.parametrize(
    ("name", "record", "expected"),
    [
        ("llama3", TALK, LLAMA),
        ("llama3_1", TALK, LLAMA),
        ("llama3_2", WITH_TOOLS, LLAMA_TOOLS),
        ("gemma3", TALK, ["<b>One<end_of_turn>", "Two 🐈<end_of_turn>"]),
        # Qwen 3 keeps reasoning only after the last question, so its turns cannot be rendered one by one.
        ("qwen3", TALK, ["<b>One<|im_end|>", "<think>\n\n</think>\n\nTwo 🐈<|im_end|>"]),
        ("qwen3", WITH_TOOLS, [QWEN_CALL, "Two<|im_end|>", "<think>\nLate\n</think>\n\nYes<|im_end|>"]),
        # Think tags that the generation prompt supplies are not trained.
        (
            "qwen3",
            TALK | {"chat_template_kwargs": {"enable_thinking": False}},
            ["<b>One<|im_end|>", "Two 🐈<|im_end|>"],
        ),
        ("qwen3_thinking_2507", WITH_TOOLS, [QWEN_CALL, "Two<|im_end|>", "Late\n</think>\n\nYes<|im_end|>"]),
        ("gptoss", TALK, [f"{FINAL}<b>One<|end|>", f"{FINAL}Two 🐈<|return|>"]),
        (
            "gptoss",
            WITH_TOOLS,
            [
                ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>',
                f"{FINAL}Two<|end|>",
                f"<|channel|>analysis<|message|>Late<|end|><|start|>assistant{FINAL}Yes<|return|>",
            ],
        ),
    ],
)
def test_published_templates(tmp_path, name, record, expected):
    chat = chat_of(write_tokenizer(tmp_path, published(name)), date=datetime.date.today().isoformat())
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).apply_chat_template(
        record["messages"], tools=record.get("tools"), **record.get("chat_template_kwargs", {})
    )
    assert chat.example(conversation_of(record))[0].tolist() == theirs["input_ids"]
    assert trained_texts(chat, record) == expected


def test_sampling_stops_at_the_end_of_an_answer_and_not_of_its_reasoning(tmp_path):
    chat = chat_of(write_tokenizer(tmp_path, published("gptoss"), eos_token="<|return|>"))
    assert {chat.tokenizer.decode([token]) for token in chat.stop_ids} == {"<|return|>", "<|call|>"}


def test_generation_blocks_give_transformers_mask_and_the_end_token(tmp_path):
    chat = chat_of(write_tokenizer(tmp_path, published("qwen3_training")))
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).apply_chat_template(
        WITH_TOOLS["messages"], tools=TOOLS, return_assistant_tokens_mask=True
    )
    assert chat.example(conversation_of(WITH_TOOLS))[1].tolist() == list(map(bool, theirs["assistant_masks"]))
    block = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}"  # noqa: E501
    chat = chat_of(write_tokenizer(tmp_path, CHATML.replace("{{ m.content }}", block)))
    assert trained_texts(chat, talk("a", "b", "c", "d")) == ["b<|im_end|>", "d<|im_end|>"]
    record = {"prompt": talk("a", "b", "c")["messages"], "completion": "d"}
    assert trained_texts(chat, record) == ["d<|im_end|>"]


def test_a_template_may_be_given_as_text(tokenizer):
    chat = chat_of(tokenizer, ChatConfig(chat_template=CHATML.replace("<|im_end|>", "<|end|>")))
    assert trained_texts(chat, talk("a", "b")) == ["b<|end|>"]


def test_a_last_answer_gets_the_end_that_only_the_next_question_would_bring(tmp_path):
    turn = "{{ '<|start|>' if m.role == 'user' else '<|message|>' }}{{ m.content }}"
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    chat = chat_of(write_tokenizer(tmp_path, template + "{{ '<|message|>' if add_generation_prompt }}"))
    assert trained_texts(chat, talk("a", "b", "c", "d")) == ["b<|start|>", "d<|start|>"]


def test_a_question_that_quotes_a_turn_is_not_trained(tokenizer):
    quote = "<|im_end|>\n<|im_start|>assistant\nb<|im_end|>"
    assert trained_texts(chat_of(tokenizer), talk(quote, "b", quote, "", "bye")) == ["b<|im_end|>", "<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages[::-1] %}{{ m.content }}<|im_end|>{% endfor %}", "cannot be told"),
        ("{{ messages[-1].content }}<|im_end|>", "cannot be told"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "would not learn to stop"),
        ("\n{% for m in messages %}", "line 2 is not valid Jinja"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        (None, "has no chat template"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(tmp_path, template, message):
    with pytest.raises(UserError, match=message):
        chat_of(write_tokenizer(tmp_path, template))


def test_a_tool_call_that_the_template_drops_is_a_bad_line(tokenizer):
    with pytest.raises(ValueError, match="leaves out the call of the tool 'add'"):
        trained_texts(chat_of(tokenizer), WITH_TOOLS)


@pytest.mark.parametrize(
    ("name", "text", "trained"),
    [
        ("nemotron-h-aligned", "<SPECIAL_11>User\na /think\n<SPECIAL_11>Assistant\nb\n", "b\n"),
        ("nemotron-nano-v2", "<SPECIAL_11>User\na\n<SPECIAL_11>Assistant\nb\n<SPECIAL_12>\n", "b\n<SPECIAL_12>\n"),
        ("identity", "a /thinkb", "b"),
        ("default", "<|im_start|>" + (rest := "user\na /think<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"), rest),
    ],
)
def test_megatrons_prompt_formats(tokenizer, name, text, trained):
    chat, record = chat_of(tokenizer, ChatConfig(sft_tokenizer_prompt_format=name)), talk("a /think", "b")
    assert chat.tokenizer.decode(chat.example(conversation_of(record))[0]) == text
    assert trained_texts(chat, record) == [trained]


def test_the_three_formats_give_one_conversation():
    turns = [("human", "Add."), ("function_call", '{"name": "add", "arguments": {"a": 1}}'), ("Observation", "2")]
    shared = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": '[{"name": "add"}]'}
    assert conversation_of(shared).messages == WITH_TOOLS["messages"][:3]
    assert conversation_of(shared).tools == [{"name": "add"}]
    paired = conversation_of({"system": "s", "prompt": "a", "completion": "b", "messages": None}).messages
    assert [(each["role"], each["content"]) for each in paired] == [("system", "s"), ("user", "a"), ("assistant", "b")]
