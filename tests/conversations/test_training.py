"""Whole jobs on conversations, against transformers on the examples taken one at a time."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from megatron.errors import UserError
from megatron.tools import convert_checkpoint, generate
from megatron.trainer.main import main
from tests.checkpoint.runs import curve, keeping, rows, train, words
from tests.checkpoint.test_lora import factors_in
from tests.conversations.helpers import CHATML, chat_of, job_flags, random_talks, talk, write_lines, write_tokenizer
from tests.parallel.exact import BOTH_SPLITS, CP, EP, PP, TP
from tests.ranks import Ranks

# The first fills a pack, and has no trained token in its first half, which is one CP rank's or one slice's.
TALKS = [talk("red " * 16, "cat"), *random_talks(5)]
LAYOUTS = [
    f"{TP} 2 {BOTH_SPLITS['batch']} --micro-batch-size 2",
    f"{TP} 2 {BOTH_SPLITS['seq']} --sequence-parallel",
    f"{CP} 2",
    f"{PP} 2",
    "--zero-stage 3",
]
# One step of plain SGD at rate 1 takes the gradient from the weights. The batch is one epoch.
STEP = "--optimizer sgd --sgd-momentum 0 --lr 1 --weight-decay 0 --clip-grad 0 --train-epochs 1 --global-batch-size 4"


@pytest.fixture(scope="module")
def two_ranks():
    with Ranks(2) as ranks:
        yield ranks


def random_model(folder, family, **more):
    """Saves a model with its tokenizer."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(write_tokenizer(folder))
    torch.manual_seed(0)
    sizes = dict(
        hidden_size=16, intermediate_size=12, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2
    )
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), initializer_range=0.3, **sizes, **more
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer


def one_at_a_time(model, tokenizer):
    """Returns the conversations' loss and their trained tokens, and leaves the gradients in the model."""
    total, count = 0, 0
    for messages in (record["messages"] for record in TALKS):
        ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
        labels = torch.full_like(ids, -100)
        for turn in range(1, len(messages), 2):
            start = len(tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"])
            end = len(tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"]) - 1  # before the line's end
            labels[start:end] = ids[start:end]
        total += torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="sum")
        count += int((labels != -100).sum())
    (total / count).backward()
    return (total / count).item(), count


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model's folder, a file of conversations, and their loss and gradients by transformers."""
    folder = tmp_path_factory.mktemp("model")
    model, tokenizer = random_model(folder, "llama")
    loss, count = one_at_a_time(model, tokenizer)
    data = write_lines(tmp_path_factory.mktemp("data") / "chats.jsonl", TALKS)
    return folder, data, loss, count, {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_loss_and_gradients_are_transformers_in_every_layout(tmp_path, base, two_ranks, layout):
    folder, data, loss, tokens, gradients = base
    sets = ("--sft --seq-length 46 --train-data-path", data, "--valid-data-path", data, "--eval-at-start")
    two_ranks.run(main, words("--pretrained-checkpoint", folder, *sets, STEP, layout, *keeping(tmp_path / "run")))
    assert [point[1] for point in curve(tmp_path / "run")] == [pytest.approx(loss, rel=1e-5)]
    score = rows(tmp_path / "run.jsonl", "valid_loss")[0]
    assert (score["valid_loss"], score["valid_tokens"]) == (pytest.approx(loss, rel=1e-5), tokens)
    convert_checkpoint.main(words("--load", tmp_path / "run", "--save", tmp_path / "hf", "--to hf"))
    before, after = (load_file(each / "model.safetensors") for each in (folder, tmp_path / "hf"))
    torch.testing.assert_close(
        {name: before[name] - after[name] for name in gradients}, gradients, rtol=1e-4, atol=2e-6
    )


@pytest.mark.parametrize(("family", "layout"), [*(("llama", layout) for layout in LAYOUTS), ("qwen3_moe", f"{EP} 2")])
def test_with_lora_loss_and_gradients_are_peft_s(tmp_path, two_ranks, family, layout):
    experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8) if family == "qwen3_moe" else {}
    model, tokenizer = random_model(tmp_path / "base", family, **experts)
    targets = dict(target_modules=[f"{stem}_proj" for stem in ("q", "k", "v", "o", "gate", "up", "down")])
    if experts:
        targets = dict(
            target_modules=targets["target_modules"][:4],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        )
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **targets))
    model.save_pretrained(tmp_path / "adapter")
    loss, _ = one_at_a_time(model, tokenizer)
    # PEFT's gradients get our names by way of an adapter's file.
    gradients = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    model.save_pretrained(tmp_path / "gradients", state_dict=gradients)

    data = ("--sft --seq-length 46 --train-data-path", write_lines(tmp_path / "chats.jsonl", TALKS))
    start = ("--pretrained-checkpoint", tmp_path / "adapter")
    two_ranks.run(main, words(*start, *data, STEP, layout, *keeping(tmp_path / "run")))
    assert [point[1] for point in curve(tmp_path / "run")] == [pytest.approx(loss, rel=1e-5)]
    before, after, wanted = (factors_in(tmp_path / each) for each in ("adapter", "run", "gradients"))
    found = {name: before[name] - after[name] for name in after}
    # An expert's gate and up each have a copy of PEFT's one A, whose gradient is the sum of theirs.
    for gate in [name for name in found if ".experts." in name and name.endswith("gate.lora_a")]:
        up = gate.replace("gate.lora_a", "up.lora_a")
        found[gate] = found[up] = found[gate] + found[up]
    assert len(found) == (64 if experts else 28) and all(each.any() for each in wanted.values())
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-6)


def test_predictions_do_not_depend_on_a_rank_that_has_no_trained_token(tmp_path, tokenizer, two_ranks):
    data = write_lines(tmp_path / "a.jsonl", TALKS[:1])
    model = "--mtp-num-layers 1 --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0"
    flags = (*job_flags(tokenizer), model, "--train-epochs 2 --data-path", data)
    train(*flags, *keeping(tmp_path / "one"))
    two_ranks.run(main, words(*flags, CP, 2, *keeping(tmp_path / "two")))
    torch.testing.assert_close(curve(tmp_path / "two"), curve(tmp_path / "one"), rtol=1e-5, atol=0)


def test_a_file_is_scored_although_a_rank_gets_none_of_it(tmp_path, base, two_ranks):
    folder, data, loss, _, _ = base
    flags = "--sft --skip-train --full-validation --seq-length 256 --metrics-file"  # which is one pack
    two_ranks.run(main, words("--load", folder, "--valid-data-path", data, flags, tmp_path / "m"))
    assert rows(tmp_path / "m", "valid_loss")[0]["valid_loss"] == pytest.approx(loss, rel=1e-5)


def test_a_resume_goes_on_exactly_and_refuses_other_conversations(tmp_path, tokenizer):
    data = write_lines(tmp_path / "a.jsonl", random_talks(8))
    flags = (*job_flags(tokenizer), "--data-path", data, "--train-epochs 2 --global-batch-size 3")
    train(*flags, *keeping(tmp_path / "whole", 99))
    train(*flags, *keeping(tmp_path / "parts", 99), "--exit-interval 1")
    with pytest.raises(UserError, match="Resuming would change the sample order: the data was conversations"):
        other = write_lines(tmp_path / "b.jsonl", random_talks(8)[::-1])
        train(*flags, *keeping(tmp_path / "parts", 99), "--data-path", other)
    train(*flags, *keeping(tmp_path / "parts", 99), "--data-path", data.rename(tmp_path / "moved.jsonl"))
    assert curve(tmp_path / "parts") == curve(tmp_path / "whole") and len(curve(tmp_path / "whole")) > 2


def test_the_tuned_model_answers_by_the_runs_template_and_stops(tmp_path, capsys):
    tokenizer = write_tokenizer(tmp_path / "tokenizer", None)
    (tmp_path / "t.jinja").write_text(CHATML.replace("<|im_end|>", "<|eot_id|>"))  # which is not the end of text
    data = write_lines(tmp_path / "a.jsonl", [talk("red", "cat dog"), talk("blue", "bird")])
    flags = "--train-epochs 40 --hidden-dropout 0 --attention-dropout 0 --lr-decay-style constant --init-method-std 0.2"
    files = ("--data-path", data, "--chat-template", tmp_path / "t.jinja", *keeping(tmp_path / "run", 99))
    train(*job_flags(tokenizer), flags, *files)
    (tmp_path / "t.jinja").unlink()
    for prompt, answer in {"red": "cat dog\n", "blue": "bird\n"}.items():
        capsys.readouterr()
        generate.main(words("--load", tmp_path / "run", "--chat --temperature 0 --prompt", prompt))
        assert capsys.readouterr().out == answer


def test_the_runs_template_reaches_an_adapter_and_the_model_merged_from_it(tmp_path):
    random_model(tmp_path / "base", "llama")
    (tmp_path / "base/additional_chat_templates").mkdir()
    (tmp_path / "base/additional_chat_templates/tool_use.jinja").write_text(CHATML)
    own = CHATML.replace("<|im_end|>", "<|eot_id|>")
    (tmp_path / "t.jinja").write_text(own)
    data = ("--sft --seq-length 46 --train-data-path", write_lines(tmp_path / "chats.jsonl", TALKS))
    start = ("--pretrained-checkpoint", tmp_path / "base", "--lora-rank 2 --chat-template", tmp_path / "t.jinja")
    train(*start, *data, STEP, *keeping(tmp_path / "run"))
    for source, form in (("run", "peft"), ("peft", "hf")):
        convert_checkpoint.main(words("--load", tmp_path / source, "--save", tmp_path / form, "--to", form))
        settings = chat_of(tmp_path / form).settings
        assert (settings.template, settings.tools_template) == (own, None), form
