import subprocess
import sys
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.config import parse, parse_sections, validate
from megatron.config.data import TokenizerConfig
from megatron.config.flag import flag, flags_of
from megatron.config.manual import manual
from megatron.config.notices import notices
from megatron.config.parser import TRAINER_SECTIONS
from megatron.errors import UserError, run_command
from tests.config.jobs import ROOT, SMALL, job, refusal, without

FLAGS = [each for section in TRAINER_SECTIONS for each in flags_of(section)]


def test_words_are_read_as_megatron_reads_them():
    config = job("--num-layers 9 --num-layers=1_0 --window-size -1,0 --normalization rmsnorm --profile-ranks 0 3")
    assert (config.model.num_layers, config.model.window_size) == (10, (-1, 0))
    assert (config.model.normalization, config.logging.profile_ranks) == ("RMSNorm", (0, 3))
    assert {"num_layers", "window_size"} <= config.given
    assert "hidden_dropout" not in config.given


def test_the_last_spelling_wins():
    assert job("--norm-epsilon 1 --layernorm-epsilon 2 --norm-epsilon 3").model.norm_epsilon == 3


def test_empty_variables_and_carriage_returns_change_nothing():
    words = [*SMALL.split(), "--bf16", "--use-flash-attn"]
    assert parse(["", *(word + "\r" for word in words[:-1]), "", words[-1], " "]) == parse(words)


def test_the_global_batch_defaults_to_one_micro_batch_a_rank():
    assert job("--tensor-model-parallel-size 2", world=6).run.global_batch_size == 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hiden-size 8", "Unknown flag --hiden-size; did you mean --hidden-size?"),
        ("--tensor_model_parallel_size 2", "did you mean --tensor-model-parallel-size?"),
        ("--tensor-model 2", "did you mean --tensor-model-parallel-size?"),
        ("--hidden-dropout 1", "--hidden-dropout must be at least 0 and below 1"),
        ("--lr nan", "--lr needs a finite number"),
        ("--clip-grad 1e999", "--clip-grad needs a finite number"),
        ("--num-layers 2.5", "--num-layers needs a whole number"),
        ("--num-layers 1000000000", "at most 10,000"),
        ("--num-layers 9000 --num-experts 9000", "at most 131,072"),
        ("--train-iters 99999999999999999999", "must fit in 64 bits"),
        ("--num-layers", "--num-layers needs a value"),
        ("--bf16 true", "--bf16 takes no value"),
        ("--step-batch-size-schedule 0:2 1B:4", "put quotes around"),
        ("--optimizer lion", "must be one of adam, sgd, muon"),
        ("--window-size 4", "--window-size takes 2 values"),
        ("--window-size 4,2", "write --window-size 4,0"),
        ("--num-attention-heads 5", "--kv-channels"),
        ("--group-query-attention --num-query-groups 3", "use 1, 2, 4"),
        ("--position-embedding-type rope --kv-channels 7", "RoPE rotates pairs"),
        ("--seq-length 17", "above --max-position-embeddings"),
        ("--swiglu --squared-relu", "keep one"),
        ("--geglu --quick-geglu", "--geglu and --quick-geglu each choose"),
        ("--qk-layernorm --qk-layernorm-scope projection", "needs --normalization RMSNorm"),
        ("--no-rope-freq [1]*77", "lists 77 layers"),
        ("--mtp-num-layers 1", "cannot shift learned positions"),
        ("--mtp-num-layers 1 --position-embedding-type none --mtp-hsm", "--mtp-hsm is not supported"),
        ("--rope-type yarn", "use --position-embedding-type yarn"),
        ("--position-embedding-type yarn --use-rope-scaling --heed-rope-flags", "so does yarn"),
        ("--position-embedding-type longrope --longrope-short-factor 1 1 1 1", "one number for each of RoPE's"),
        ("--multi-latent-attention", "needs --position-embedding-type rope"),
        ("--multi-latent-attention --position-embedding-type rope --clip-qkv 1", "cannot take --clip-qkv"),
        ("--bf16 --fp16", "keep one"),
        ("--num-experts 2 --moe-router-topk 3", "above --num-experts"),
        ("--num-experts 4 --moe-router-group-topk 2", "give --moe-router-num-groups"),
        ("--num-experts 4 --moe-router-num-groups 3 --moe-router-group-topk 1", "must divide --num-experts 4"),
        ("--num-experts 4 --moe-router-num-groups 4 --moe-router-group-topk 1", "use 2 to 4"),
        ("--num-experts 4 --moe-router-num-groups 4 --moe-router-group-topk 3", "--moe-router-group-score-topk 1 to 1"),
        ("--num-experts 2 --moe-router-topk 1", "needs --moe-router-pre-softmax"),
        ("--num-experts 2 --xielu", "dense MLPs"),
        ("--num-experts 2 --moe-layer-freq [0,1]", "lists 2 layers"),
        ("--moe-layer-freq '__import__(\"os\")'", "a list of 0 and 1"),
        ("--moe-layer-freq [1]*99999*99999*99999", "more than 10,000 layers"),
    ],
)
def test_bad_input_gets_one_message(flags, message):
    text = refusal(flags)
    assert message in text
    assert "\n" not in text


def test_all_problems_come_at_once_and_none_that_follows_from_another():
    words = without(SMALL.split(), "--lr")
    bad = "--log-intervl --fim-data --train-iters x --hidden-dropout 2 --bf16 --fp16 --save x --model-parallel-size 3"
    with pytest.raises(UserError) as caught:
        parse(words + bad.split(), 4)
    lines = str(caught.value).split("\n  - ")
    expected = ["intervl", "fim-data", "train-iters", "hidden-dropout", "fp16", "Missing --lr", "--save", "4 ranks"]
    assert lines[0] == "8 problems with the flags:"
    assert all(any(each in line for line in lines) for each in expected)


def test_a_misspelt_required_flag_is_not_also_reported_as_missing():
    with pytest.raises(UserError, match=r"^Unknown flag --num-layer; did you mean --num-layers\?$"):
        parse([*without(SMALL.split(), "--num-layers"), "--num-layer", "2"])


@pytest.mark.parametrize(
    ("text", "pattern"), [("2", 2), ("[0,1,1,0]", (0, 1, 1, 0)), ("'([0]*1+3*[1])'", (0, 1, 1, 1))]
)
def test_layer_patterns(text, pattern):
    assert job(f"--num-experts 2 --moe-layer-freq {text}").moe.moe_layer_freq == pattern


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([each.option for each in FLAGS]),
            st.lists(
                st.sampled_from(["0", "1", "2", "3", "-1", "0.5", "nan", "1e30", "", "x", "1,0", "[]"]), max_size=1
            ),
        ),
        max_size=4,
    ),
    st.integers(1, 12),
)
def test_any_command_line_gives_a_valid_job_or_a_user_error(extra, world):
    try:
        config = parse([*SMALL.split(), *(word for name, values in extra for word in (name, *values))], world)
    except UserError as error:
        assert "--" in str(error)
    else:
        assert isinstance(notices(config), tuple)
        assert config.checkpoint.supplies_model or validate(config) == config


def test_a_checkpoint_may_supply_the_model(tmp_path):
    shape = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "max_position_embeddings": 64}
    words = without(SMALL.split(), *("--" + name.replace("_", "-") for name in shape))
    with pytest.raises(UserError, match="Missing --num-layers, --hidden-size"):
        parse(words)
    config = parse([*words, "--load", str(tmp_path), "--use-checkpoint-args", "--tensor-model-parallel-size", "4"], 4)
    with pytest.raises(UserError, match="no checkpoint supplies them"):
        validate(config)
    with pytest.raises(UserError, match="above --num-attention-heads 2"):
        validate(config.replace(**shape))
    assert validate(config.replace(**shape | {"num_attention_heads": 4})).model.head_width == 4


@dataclass(frozen=True, kw_only=True)
class ToolFlags:
    """A tool"""

    count: int = flag(help="Samples.", least=1)
    seq_length: int = flag(8, "Tokens.")


def test_a_tool_takes_its_own_sections():
    tool, tokenizer = parse_sections(
        ["--cou", "3", "--vocab-size", "9"], ToolFlags, TokenizerConfig, abbreviations=True
    )
    assert (tool.count, tokenizer.vocab_size) == (3, 9)
    with pytest.raises(UserError, match="Unknown flag --bf16"):
        parse_sections(["--count", "3", "--bf16"], ToolFlags)
    (tool,) = parse_sections([*SMALL.split(), "--use-flash-attn", "--count", "1"], ToolFlags, trainer_flags=True)
    assert tool.seq_length == 16


def test_help_is_grouped_searchable_and_free_of_torch(capsys):
    check = "import atexit, runpy, sys; atexit.register(lambda: print('torch' in sys.modules)); "
    check += "sys.argv[1:] = ['--help']; runpy.run_module('megatron', run_name='__main__')"
    shown = subprocess.run([sys.executable, "-c", check], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert shown.endswith("\nFalse\n")
    assert "\nLayout:\n" in shown
    assert all(f"\n  {each.option}" in shown for each in FLAGS)
    with pytest.raises(SystemExit):
        parse(["--help", "rope"])
    found = capsys.readouterr().out
    assert "--rotary-base" in found
    assert "--adam-eps" not in found


def test_no_two_flags_share_a_spelling():
    spellings = [name for each in FLAGS for name in (each.option, *each.aliases)]
    assert len(spellings) == len(set(spellings))


def test_the_manuals_table_is_current():
    current = (ROOT / "docs/flags.md").read_text() == manual() + "\n"
    assert current, "run: python -m megatron.config.manual > docs/flags.md"


def test_a_command_shows_a_user_error_as_one_message():
    with pytest.raises(SystemExit) as caught:
        run_command(lambda: job("--lr x"))
    assert caught.value.code == "error: --lr needs a number, not 'x'."
