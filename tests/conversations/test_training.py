"""Whole jobs on conversations, against transformers on the examples taken one at a time."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from megatron.errors import UserError
from megatron.tools import convert_checkpoint, generate
from megatron.trainer.main import main
from tests.checkpoint.runs import curve, keeping, rows, train, words
from tests.conversations.helpers import CHATML, job_flags, random_talks, talk, write_lines, write_tokenizer
from tests.parallel.exact import BOTH_SPLITS, CP, PP, TP
from tests.ranks import Ranks

# The first fills a pack, and has no trained token in its first half, which is one CP rank's or one slice's.
TALKS = [talk("red " * 16, "cat"), *random_talks(5)]


@pytest.fixture(scope="module")
def two_ranks():
    with Ranks(2) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model's folder, a file of conversations, and their loss and gradients by transformers."""
    folder = write_tokenizer(tmp_path_factory.mktemp("model"))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    torch.manual_seed(0)
    sizes = dict(
        hidden_size=16, intermediate_size=12, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2
    )
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, **sizes)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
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
    data = write_lines(tmp_path_factory.mktemp("data") / "chats.jsonl", TALKS)
    return folder, data, (total / count).item(), count, {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize(
    "layout",
    [
        f"{TP} 2 {BOTH_SPLITS['batch']} --micro-batch-size 2",
        f"{TP} 2 {BOTH_SPLITS['seq']} --sequence-parallel",
        f"{CP} 2",
        f"{PP} 2",
        "--zero-stage 3",
    ],
)
def test_loss_and_gradients_are_transformers_in_every_layout(tmp_path, base, two_ranks, layout):
    folder, data, loss, tokens, gradients = base
    # One step of plain SGD at rate 1 takes the gradient from the weights. The batch is one epoch.
    step = (
        "--optimizer sgd --sgd-momentum 0 --lr 1 --weight-decay 0 --clip-grad 0 --train-epochs 1 --global-batch-size 4"
    )
    sets = ("--sft --seq-length 46 --train-data-path", data, "--valid-data-path", data, "--eval-at-start")
    two_ranks.run(main, words("--pretrained-checkpoint", folder, *sets, step, layout, *keeping(tmp_path / "run")))
    assert [point[1] for point in curve(tmp_path / "run")] == [pytest.approx(loss, rel=1e-5)]
    score = rows(tmp_path / "run.jsonl", "valid_loss")[0]
    assert (score["valid_loss"], score["valid_tokens"]) == (pytest.approx(loss, rel=1e-5), tokens)
    convert_checkpoint.main(words("--load", tmp_path / "run", "--save", tmp_path / "hf", "--to hf"))
    before, after = (load_file(each / "model.safetensors") for each in (folder, tmp_path / "hf"))
    torch.testing.assert_close(
        {name: before[name] - after[name] for name in gradients}, gradients, rtol=1e-4, atol=2e-6
    )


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
