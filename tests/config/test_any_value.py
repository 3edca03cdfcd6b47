"""Every flag of every command, given an empty, blank or malformed value, gives a working run or one message.

The runs are real. They share one process, with the hub and W&B turned off, and each has a scratch folder.
"""

import contextlib
import io
import json
import os
import signal
import tempfile
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megatron.config import parse
from megatron.config.data import TokenizerConfig
from megatron.config.flag import flags_of
from megatron.config.foreign import foreign_flags
from megatron.config.notices import notices
from megatron.config.parser import TRAINER_SECTIONS
from megatron.errors import UserError
from megatron.preprocess.inputs import InputFlags
from megatron.tools import convert_checkpoint, dump_samples, generate, merge_datasets, preprocess_data, train_tokenizer
from tests.ranks import run_ranks

SECONDS = 60  # for one run
NULL = "--tokenizer-type NullTokenizer --vocab-size 50"
BPE = "--tokenizer-type GPT2BPETokenizer --vocab-size 260"
JOB = (
    "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 4 --max-position-embeddings 4 --lr 0.01 "
    f"--micro-batch-size 2 --train-iters 2 --eval-iters 1 --save-interval 9 {NULL}"
)
DATA = "--data-path ../data/x_text_document --split 2,1,1"
COMMANDS = {
    "trainer.main": (f"{JOB} {DATA}", TRAINER_SECTIONS),
    "tools.preprocess_data": (
        f"--input ../ids.txt --output-prefix x --workers 1 {NULL}",
        (InputFlags, preprocess_data.PreprocessFlags, preprocess_data.MegatronFlags, TokenizerConfig),
    ),
    "tools.train_tokenizer": (
        f"--input ../ids.txt --output-prefix x {BPE}",
        (InputFlags, train_tokenizer.TrainFlags),
    ),
    "tools.merge_datasets": ("--input ../data --output-prefix x", (merge_datasets.MergeFlags,)),
    "tools.dump_samples": (f"{JOB} {DATA}", (dump_samples.DumpFlags,)),
    "tools.generate": ("--load ../run --max-new-tokens 2", (generate.GenerateFlags, TokenizerConfig)),
    "tools.convert_checkpoint": ("--load ../run --save x --to native", (convert_checkpoint.ConvertFlags,)),
}
FLAGS = [(name, each) for name, (_, sections) in COMMANDS.items() for part in sections for each in flags_of(part)]
# What else a flag needs to be acted on, by a part of its name.
NEEDS = {
    "moe-": "--num-experts 4",
    "moe-router-bias": "--moe-router-enable-expert-bias --moe-router-score-function sigmoid",
    "rotary": "--position-embedding-type rope",
    "rope-": "--position-embedding-type rope --use-rope-scaling",
    "loss-scale": "--fp16 --initial-loss-scale 8",
    "sgd-": "--optimizer sgd",
    "decoupled": "--decoupled-lr 1",
    "t-weight-decay": "--weight-decay-incr-style linear --end-weight-decay 1",
    "d-weight-decay": "--weight-decay-incr-style linear --start-weight-decay 1",
    "wandb-": "--wandb-project p --wandb-exp-name n",
    "validation-set-names": "--multiple-validation-sets",
    "vocab-file": "--tokenizer-type GPT2BPETokenizer --merge-file ../bpe/merges.txt",
    "merge-file": "--tokenizer-type GPT2BPETokenizer --vocab-file ../bpe/vocab.json",
    "tokenizer-model": "--tokenizer-type HuggingFaceTokenizer",
}
BLANK = [[], [""], [" "], ["\t\n"], ["", ""], ["", "1"], ["1", "", "1"]]
MALFORMED = [[word] for word in ["x", "1,", "1,,1", "1 1", "nan", "-inf", "0x1", "$UNSET", "None", "1.5.", "-"]]
PATHS = [[word] for word in [".", "../ids.txt", "../ids.txt/x", "x" * 300, "a\udcff", "\x1b[0m"]]
EDGES = [[word] for word in ["0", "-1", "1e-320", "1e-40", "1e5", "1e30", "1e39", "1e308", "9" * 30]]


def values_for(flag):
    """Paths mean nothing special to a number, nor edges to text."""
    return BLANK + MALFORMED + (PATHS if str in flag.items else EDGES)


def _outcome(name, flag, words):
    """Whether the command worked. Anything but success or a message that names what is wrong is raised."""
    base = COMMANDS[name][0]
    if "data" in flag.name and flag.name.endswith("path") and "cache" not in flag.name and flag.name != "data_path":
        base = JOB + ("" if "args" in flag.name else " --train-data-path ../data/x_text_document")
    needs = [needed for part, needed in NEEDS.items() if part in flag.option]
    argv = [*" ".join([base, *needs]).split(), flag.option, *words]
    output = io.StringIO()
    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.chdir(folder):
        signal.alarm(SECONDS)
        try:
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                import_module(f"megatron.{name}").main(argv)
        except UserError as error:
            assert "--" in str(error) or any(word.strip() and word in str(error) for word in words), error
            return False
        finally:
            signal.alarm(0)
        assert "Traceback" not in output.getvalue(), output.getvalue()
        if flag.items and not "".join(words).strip() and flag.default != "":
            assert f"{flag.option} is empty" in output.getvalue()
        if (name, flag.name) == ("trainer.main", "save"):
            assert Path(words[0], "iter_0000002").is_dir()
    return True


def _hung(*_):
    raise AssertionError(f"the run took over {SECONDS} s")


def _prepare():
    os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")
    import_module("huggingface_hub.constants").HF_HUB_OFFLINE = True  # it may have read the variable already
    signal.signal(signal.SIGALRM, _hung)
    Path("ids.txt").write_text("1 2 3 10 11 12 20 21 22\n" * 8)
    preprocess_data.main(f"--input ids.txt --output-prefix data/x {NULL}".split())
    train_tokenizer.main(f"--input ids.txt --output-prefix bpe {BPE}".split())
    import_module("megatron.trainer.main").main(f"{JOB} --mock-data --save run".split())


def _at_random(examples):
    # No path that leaves the scratch folder, no -h, and no number that would make a run long.
    text = st.text(st.characters(exclude_categories=("Cs", "Nd"), exclude_characters="\0/~.h"), max_size=4)
    cases = st.sampled_from(FLAGS).flatmap(
        lambda case: st.tuples(st.just(case), st.sampled_from(values_for(case[1])) | st.lists(text, max_size=2))
    )

    @settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
    )
    @given(cases)
    def check(case):
        outcomes.add(_outcome(*case[0], case[1]))

    outcomes = set()
    _prepare()
    check()
    return outcomes


def _all_of(name):
    failures = {}
    _prepare()
    for flag in (flag for command, flag in FLAGS if command == name):
        for words in values_for(flag):
            try:
                _outcome(name, flag, words)
            except Exception as error:
                failures[f"{flag.option} {words!a:.30}"] = f"{error!a:.200}"
    return failures


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


@pytest.mark.parametrize("examples", [60, pytest.param(3000, marks=pytest.mark.slow)])
def test_any_value_gives_a_run_or_one_message(examples):
    assert run_ranks(1, _at_random, examples, timeout=3000) == [{True, False}]


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_with_every_listed_value(name):
    (failures,) = run_ranks(1, _all_of, name, timeout=3000)
    assert not failures, json.dumps(failures, indent=1)


def test_no_flag_of_the_trainer_takes_an_empty_value_in_silence():
    ours = {each.option: bool(each.items) for name, each in FLAGS if name == "trainer.main"}
    base, plain = f"{JOB} --mock-data".split(), parse(f"{JOB} --mock-data".split())
    for option, valued in ({name: each.values != "0" for name, each in foreign_flags().items()} | ours).items():
        for words in [[""], [" "], ["", "1"]] if valued and option in ours else [[""]] * valued:
            try:
                config = parse([*base, option, *words])
            except UserError as error:
                assert option in str(error)
            else:
                assert option in " ".join(notices(config)) and config.replace(unused=plain.unused) == plain
