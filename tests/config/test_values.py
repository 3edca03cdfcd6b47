"""Empty values, lists with gaps, numbers at the edge, and flags that cancel each other."""

import shlex

import pytest

from megatron.config import parse_sections
from megatron.config.data import TokenizerConfig
from megatron.config.flag import flags_of
from megatron.config.idle import idle_fields
from megatron.config.notices import notices
from megatron.config.parser import TRAINER_SECTIONS
from megatron.spec.timetable import Timetable
from megatron.tools import preprocess_data
from megatron.tools.generate import GenerateFlags
from tests.config.jobs import job, refusal


@pytest.mark.parametrize(
    "flags",
    [
        "--save-interval 1 --save ''",
        "--save-interval 1 --save=",
        "--pretrained-checkpoint ' '",
        "--data-path ''",
        "--split ''",
        "--lr '' ''",
        "--normalization ''",
        "--iterations-to-skip ''",
    ],
)
def test_an_empty_value_that_would_cost_something_is_refused(flags):
    assert "is empty, as from an unset shell variable" in refusal(flags)


@pytest.mark.parametrize(
    "flags", ["--data-path '' a '' b", "--data-path a '' b", "--profile-ranks 0 ' ' 2", "--rampup-batch-size 2 '' 2 8"]
)
def test_an_empty_word_inside_a_list_is_refused(flags):
    assert refusal(flags).startswith(f"{flags.split()[0]} has an empty word among")


def test_empty_optional_text_counts_as_not_given_and_is_named():
    config = job("--overlap-trace earlier --overlap-trace '' --wandb-entity ' ' --metrics-file '' --metrics-file m")
    assert (config.logging.overlap_trace, config.logging.wandb_entity, config.logging.metrics_file) == (None, None, "m")
    assert notices(config) == (
        "Warning: --overlap-trace is empty, and counts as not given; --wandb-entity is empty, and counts as not given. "
        "Is a shell variable unset?",
    )


def test_an_empty_word_after_a_list_is_named_and_after_one_value_is_nothing():
    config = job("--iterations-to-skip 1 2 ''")
    assert config.run.iterations_to_skip == (1, 2)
    assert "--iterations-to-skip ends in an empty word" in notices(config)[0]
    assert "--data-path has an empty word" in refusal("--data-path a ''") and "--load is empty" in refusal("--load ''")
    assert job("--lr 1 '' --num-workers 2 ''") == job("--lr 1 --num-workers 2")


def test_tools_name_empty_values_and_a_prompt_may_be_blank(capsys):
    assert parse_sections(["--vocab-file", ""], TokenizerConfig) == (TokenizerConfig(),)
    assert "--vocab-file is empty" in capsys.readouterr().err
    assert parse_sections(["--load", "x", "--prompt", "\n"], GenerateFlags)[0].prompt == "\n"


@pytest.mark.parametrize(
    "text",
    ["6,2,0", "6/2/0", "'6,2,0'", "6 2", " 6, 2, 0 ", "[6, 2]", "75%,25%", "6:2", "6-2-0", "6_2", ".75,.25", "6,2,"],
)
def test_splits_as_people_write_them(text):
    assert job(f"--split {shlex.quote(text)}").data.shares == (0.75, 0.25, 0)


@pytest.mark.parametrize(
    "text",
    ["90,,10", ",5,5", "90, ,10", "90,x,10", "9O,5,5", "90,nan,10", "valid=1,train=9", "1_000,1", "9,$V1", "9" * 400],
)
def test_a_split_with_a_gap_or_a_word_is_refused(text):
    assert "must be one to three shares" in refusal(f"--split {shlex.quote(text)}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--step-batch-size-schedule 0:2,,64:4", "'' is not TOKENS:SIZE"),
        ("--step-batch-size-schedule 0:99999999999", "at most 16,777,216"),
        ("--global-batch-size 1000000000000", "at most 16,777,216"),
        ("--clip-qkv 1e39", "--clip-qkv must be above 0 and at most 3e+38"),
        ("--clip-qkv 1e5 --fp16", "above 65,504"),
        ("--num-experts 4 --moe-z-loss-coeff 1e39", "does not fit in fp32"),
        ("--num-experts 4 --moe-z-loss-coeff 1e30 --fp16", "times the loss scale"),
        ("--num-experts 4 --moe-expert-capacity-factor 1e308", "at most 3e+38"),
        ("--distributed-timeout-minutes 1e-320", "at least 0.01"),
        ("--eval-iters -1 --skip-train", "leaves nothing to do"),
    ],
)
def test_numbers_that_cannot_work_are_refused(flags, message):
    assert message in refusal(flags)


def test_eval_iters_minus_one_is_no_evaluation():
    config = job("--eval-iters -1 --eval-interval 1")
    assert config == job("--eval-iters 0 --eval-interval 1")
    assert Timetable(config.run, 16, 1).requested == (4, 0, 0)


MOE = "--num-experts 4"


@pytest.mark.parametrize(
    ("flag", "needs", "cancelled_by"),
    [
        ("--use-checkpoint-opt-param-scheduler", "--load x", "--no-load-optim"),
        ("--use-checkpoint-opt-param-scheduler", "--load x", "--finetune"),
        ("--override-opt-param-scheduler", "--load x", "--no-load-optim"),
        ("--no-load-optim", "--load x", "--finetune"),
        ("--continue-datasets", "--load x", "--finetune"),
        ("--allow-data-change", "--load x", "--finetune"),
        ("--min-lr 1e-4", "", "--lr-decay-style constant"),
        ("--lr-decay-iters 5", "--lr-decay-style constant --lr-warmup-fraction 0.1", "--lr-warmup-fraction 0"),
        ("--lr-warmup-init 1e-4", "--lr-warmup-iters 1", "--lr-warmup-iters 0"),
        ("--weight-decay 1", "", "--weight-decay-incr-style linear --start-weight-decay 0 --end-weight-decay 1"),
        ("--eval-interval 1", "", "--eval-iters 0"),
        ("--eval-at-start", "", "--eval-iters -1"),
        ("--save x", "--save-interval 1", "--skip-train"),
        ("--exit-interval 1", "", "--compare-splits"),
        ("--make-vocab-size-divisible-by 8", "", "--padded-vocab-size 256"),
        ("--no-bias-gelu-fusion", "", "--swiglu"),
        ("--moe-aux-loss-coeff 1", MOE, "--moe-router-load-balancing-type none"),
        ("--moe-router-load-balancing-type aux_loss", f"{MOE} --moe-aux-loss-coeff 1", "--moe-aux-loss-coeff 0"),
        ("--moe-router-pre-softmax", MOE, "--moe-router-score-function sigmoid"),
        ("--null-tokenizer-pad-id 3", "", "--tokenizer-type TikTokenizer"),
        ("--vocab-size 9", "", "--tokenizer-type Llama2Tokenizer"),
        ("--log-timers-to-tensorboard", "--tensorboard-dir x", "--tensorboard-dir ''"),
    ],
)
def test_a_flag_that_another_cancels_is_named(flag, needs, cancelled_by):
    named = f"{flag.split()[0]} ("
    assert named not in " ".join(notices(job(f"{flag} {needs}")))
    assert named in notices(job(f"{flag} {needs} {cancelled_by}"))[0]


def test_every_idle_name_is_a_flag():
    idle = {**idle_fields(job()), **idle_fields(job("--eval-iters 0 --compare-splits --lr-decay-style constant"))}
    assert idle and idle.keys() <= {each.name for section in TRAINER_SECTIONS for each in flags_of(section)}


def test_preprocessing_names_the_flags_of_another_tokenizer(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("1 2")
    flags = f"--input {tmp_path}/a.txt --output-prefix {tmp_path}/a --tokenizer-type NullTokenizer --vocab-size 9"
    preprocess_data.main([*flags.split(), "--tokenizer-model", "x"])
    assert "Ignored, with no effect on the output: --tokenizer-model\n" in capsys.readouterr().err
