"""`--load BASE --save BRANCH`, started again with the same command; and `--extend-context`."""

import shutil

import pytest

from megatron.checkpoint import open_checkpoint
from megatron.config import parse
from megatron.errors import UserError
from megatron.launch.place import locate
from megatron.tools.convert_checkpoint import main as convert
from megatron.tools.dump_samples import main as dump
from megatron.trainer.session import opened
from tests.checkpoint.runs import (
    LLAMA_STYLE,
    NO_DROPOUT,
    SHAPE,
    assert_same,
    curve,
    flip,
    keeping,
    rows,
    tensors,
    train,
    words,
)
from tests.data.helpers import corpus
from tests.ranks import run_ranks

JOB = (
    f"{SHAPE} {LLAMA_STYLE} {NO_DROPOUT} --num-layers 1 --tokenizer-type NullTokenizer --vocab-size 1000 "
    "--seq-length 6 --micro-batch-size 2 --global-batch-size 4 --train-iters 8 --lr 0.01 --eval-iters 0 --split 1"
)
ANNEAL = "--lr-decay-style WSD --lr-wsd-decay-iters 3 --train-iters 6 --override-opt-param-scheduler"
LONGER = "--seq-length 12 --global-batch-size 2 --rotary-base 50000"
EXTEND = "--extend-context --allow-data-change"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("branches")
    job = JOB, "--data-path 3", corpus(folder / "a", 30), "1", corpus(folder / "b", 30, first=500)
    train(*job, *keeping(folder / "base", 1), "--exit-interval 2")
    return folder, job


@pytest.fixture
def job(prepared, tmp_path):
    """Its flags. `tmp_path / "base"` has iterations 1 and 2 of it."""
    shutil.copytree(prepared[0] / "base", tmp_path / "base")
    return prepared[1]


def branch(folder, base):
    return *keeping(folder, 1), "--load", base


def progress(folder):
    return open_checkpoint(str(folder)).progress


@pytest.mark.parametrize(
    ("base", "flags", "meanwhile"),
    [
        pytest.param("base", "", "trains on", marks=pytest.mark.slow),
        ("base", "--ckpt-step 1 --no-load-optim", "trains on"),
        ("base/iter_0000002", f"{LONGER} {EXTEND}", "is removed"),
        pytest.param("megatron", "--no-load-optim --allow-data-change", "stays", marks=pytest.mark.slow),
    ],
)
def test_a_restarted_branch_is_the_unbroken_one(job, tmp_path, base, flags, meanwhile):
    if base == "megatron":
        convert(words("--load", tmp_path / "base", "--save", tmp_path / base, "--to megatron"))
    unbroken, broken = ((*job, ANNEAL, flags, *branch(tmp_path / name, tmp_path / base)) for name in ("one", "two"))
    train(*unbroken)
    train(*broken, "--exit-interval 3")
    if meanwhile == "trains on":
        train(*job, *keeping(tmp_path / "base", 1), "--exit-interval 5")
    elif meanwhile == "is removed":
        shutil.rmtree(tmp_path / "base")
    train(*broken, "--exit-interval 4")
    train(*broken)
    assert curve(tmp_path / "two") == curve(tmp_path / "one")
    assert_same(tensors(tmp_path / "two", 6), tensors(tmp_path / "one", 6))
    assert len(progress(tmp_path / "two")["forks"]) == 1


@pytest.mark.slow
def test_ranks_agree_on_a_restart_in_another_layout(job, tmp_path):
    one, two = ((*job, ANNEAL, "--fp64", *branch(tmp_path / name, tmp_path / "base")) for name in ("one", "two"))
    train(*one)
    run_ranks(2, train, *two, "--exit-interval 4")
    run_ranks(2, train, *two, "--tensor-model-parallel-size 2")
    assert_same(tensors(tmp_path / "two", 6), tensors(tmp_path / "one", 6), 1e-9)


def test_a_run_may_move_back_and_forth_between_two_folders(job, tmp_path):
    for stop, (source, target) in zip((3, 4, 5), [("base", "b"), ("b", "base"), ("base", "b")]):
        train(*job, *branch(tmp_path / target, tmp_path / source), "--exit-interval", stop)
    assert [point[0] for point in curve(tmp_path / "b")] == [3, 5]


def test_a_branch_restarts_with_its_base_inside_its_folder(job, tmp_path):
    nest = tmp_path / "nest"
    shutil.copytree(tmp_path / "base", nest / "base")
    for stop in (3, 4):
        train(*job, *branch(nest, nest / "base"), "--exit-interval", stop)
    train(*job, *branch(nest, nest / "iter_0000003"), "--exit-interval 4")  # its own checkpoint is no base
    assert [point[0] for point in curve(nest)] == [3, 4, 4]
    assert len(progress(nest)["forks"]) == 1


def test_a_folder_with_another_branch_is_refused(job, tmp_path):
    base, first, second = (tmp_path / name for name in ("base", "first", "second"))
    train(*job, *branch(first, base), "--ckpt-step 1 --exit-interval 2")
    train(*job, *branch(second, base), "--exit-interval 3")
    for start in [(base, "--ckpt-step 2"), (base / "iter_0000002",), (second,)]:
        with pytest.raises(UserError, match=r"holds a branch that began at iteration 1 of .*base, not at"):
            train(*job, *branch(first, start[0]), *start[1:])
    with pytest.raises(UserError, match="typo holds no checkpoint"):
        train(*job, *branch(first, tmp_path / "typo"))
    flip(first / "iter_0000002/checkpoint.json", 100)
    with pytest.raises(UserError, match=r"damaged.*pass --load .*first"):
        train(*job, *branch(first, base), "--ckpt-step 1")
    assert [path.name for path in first.glob("iter_*")] == ["iter_0000002"]


def test_a_longer_context_keeps_the_optimizer_the_schedule_and_the_place_in_the_data(job, tmp_path, capsys):
    base, longer = tmp_path / "base", tmp_path / "longer"
    with pytest.raises(UserError, match=r"--rotary-base is 10000 .* go on with --extend-context"):
        train(*job, LONGER, *branch(longer, base))
    with pytest.raises(UserError, match=r"--seq-length was 6 and is 12.* --extend-context to go on"):
        train(*job, "--seq-length 12", *branch(longer, base))
    with pytest.raises(UserError, match=r"--norm-epsilon is .* on purpose, start a new run"):
        train(*job, LONGER, "--extend-context --norm-epsilon 0.1", *branch(longer, base))
    with pytest.raises(UserError, match=r"weights differ.* --continue-datasets"):
        train(*job, LONGER, "--extend-context", *branch(longer, base), "--data-path 1", *job[2:])

    # An iteration without an update shows the state as it was loaded.
    train(*job, LONGER, EXTEND, "--iterations-to-skip 3", *branch(tmp_path / "idle", base), "--exit-interval 3")
    assert_same(tensors(tmp_path / "idle"), tensors(base))
    before, after = (open_checkpoint(str(folder)) for folder in (base, tmp_path / "idle"))
    assert after.counters == before.counters and after.model.rotary_base == 50000
    assert [each["position"] for each in before.data["plan"]["datasets"]] == [6, 2]
    assert [each["first"] for each in after.data["plan"]["datasets"]] == [3, 1]

    train(*job, LONGER, EXTEND, *branch(longer, base))
    capsys.readouterr()
    for folder in (base, longer):
        dump(words(*job, LONGER, EXTEND, "--load", folder))
    lines = capsys.readouterr().out.splitlines()
    assert len(set(lines)) == 12 and lines[:12] == lines[12:]

    train(*job, *keeping(base, 1))
    long, short = (rows(f"{folder}.jsonl") for folder in (longer, base))
    assert [row["lr"] for row in long] == pytest.approx([row["lr"] for row in short], rel=1e-12)
    assert [12 * row["consumed_samples"] for row in long] == [6 * row["consumed_samples"] for row in short]


def test_a_longer_context_may_stretch_rope_but_not_drop_it(job, tmp_path):
    longer = *job, "--seq-length 12 --global-batch-size 2", *branch(tmp_path / "longer", tmp_path / "base")
    yarn = "--position-embedding-type yarn --rotary-scaling-factor 2 --original-max-position-embeddings 6 --mscale 2"
    with pytest.raises(UserError, match="go on with --extend-context"):
        train(*longer, yarn)
    for other in ("--position-embedding-type none", f"{yarn} --rotary-interleaved", f"{yarn} --no-rope-freq 1"):
        with pytest.raises(UserError, match="on purpose, start a new run"):
            train(*longer, other, "--extend-context")
    train(*longer, yarn, EXTEND, "--exit-interval 3")
    saved = open_checkpoint(str(tmp_path / "longer"))
    assert (saved.model.rope_kind, saved.counters["steps"]) == ("yarn", 3)


def test_a_length_in_tokens_stays_that_length(job, tmp_path):
    flags = " ".join(words(*job)).replace("--train-iters 8", "--train-tokens 192")
    train(flags, "--seq-length 12", EXTEND, *branch(tmp_path / "longer", tmp_path / "base"))
    got = [(row["iteration"], 12 * row["consumed_samples"], row["lr"]) for row in rows(tmp_path / "longer.jsonl")]
    assert got == [(3, 96, 0.005), (4, 144, 0.0025), (5, 192, 0.0)]


def test_megatrons_run_goes_on_at_a_longer_context(reference, tmp_path):
    folder = reference / "models/llama"
    flags = (folder / "save_flags.txt").read_text(), "--tensor-model-parallel-size 1 --extend-context --train-iters 6"
    data = "--data-path", reference / "models/data_text_document", "--data-cache-path", tmp_path / "cache"
    longer = "--seq-length 64 --max-position-embeddings 64 --rotary-base 50000 --override-opt-param-scheduler"
    job = *flags, *data, longer, *branch(tmp_path / "run", folder / "torch_dist")
    with pytest.raises(UserError, match=r"--seq-length is 32.*may repeat or skip data"):
        train(*job)
    train(*job, "--allow-data-change")
    saved = open_checkpoint(str(tmp_path / "run"))
    assert (saved.counters["steps"], saved.progress["consumed_train_samples"]) == (6, 20 // 2 + 4)


def test_a_finished_run_whose_data_changed_has_a_batch_to_time(job, tmp_path):
    changed = *job, *keeping(tmp_path / "base"), "--continue-datasets --data-path 1", *job[2:]
    train(*changed)
    with opened(parse(words(*changed, "--compare-splits")), locate()) as (finished, _):
        plan = finished.data.train.samples
        assert plan.plan.start == 8
        assert finished.next_batches()[0].tokens[0].tolist() == plan[8].ids[:-1].tolist()
