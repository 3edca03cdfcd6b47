"""Resuming after a change of data. Ids are unique, so each sample says which dataset and tokens it holds."""

import shutil

import pytest

from megatron.checkpoint import open_checkpoint
from megatron.engine.step import Engine
from megatron.errors import UserError
from megatron.tools import dump_samples
from megatron.trainer.main import main
from tests.data.helpers import JOB, corpus, open_data, rows, words
from tests.ranks import run_ranks

FIRST = {"a": 0, "b": 100_000, "c": 200_000}


@pytest.fixture(autouse=True)
def corpora(in_scratch_folder):
    for seed, (name, first) in enumerate(FIRST.items()):
        corpus(name, 200, first, seed)


def run(flags, start, stop, saved=None):
    data = open_data(f"--split 1 {flags}", saved=saved)
    return rows(data.train, start, stop), data.describe(stop)


def of(name, samples):
    return [sample for sample in samples if sample[0] // 100_000 * 100_000 == FIRST[name]]


def alone(name):
    """One epoch of the dataset, in the order that every short run reads it."""
    loader = open_data(f"--data-path {name} --split 1").train
    return rows(loader, 0, len(loader.samples))


def test_no_sample_is_repeated_or_skipped_across_changes_of_blend():
    read, saved, start = [], None, 0
    for blend, length, stop in [
        ("3 a 1 b", 200, 101),
        ("1 b 1 a", 200, 150),  # new weights, in another order
        ("1 b 2 c", 300, 243),  # a rests, c is new, and the run is longer
        ("a", 300, 260),  # a returns, alone
        ("a b c", 400, 350),  # no weights
        ("5 a 1 b 1 c", 420, 420),
    ]:
        samples, saved = run(f"--data-path {blend} --train-iters {length} --continue-datasets", start, stop, saved)
        if blend == "1 b 2 c":
            assert [len(of(name, samples)) for name in "abc"] == [0, 31, 62]
        read, start = read + samples, stop
    assert len(set(read)) == len(read) == 420
    for name, dataset in zip("abc", saved["plan"]["datasets"]):
        assert of(name, read) == alone(name)[: dataset["position"]]


def test_a_longer_run_finishes_the_epoch_before_it_begins_another():
    epoch = alone("a")
    first, saved = run("--data-path a --train-iters 100", 0, 60)
    second, _ = run(f"--data-path a --train-iters {2 * len(epoch)} --continue-datasets", 60, 2 * len(epoch), saved)
    read = first + second
    assert read[: len(epoch)] == epoch
    again = [token for sample in read[len(epoch) :] for token in sample[1:]]
    assert len(set(again)) == len(again) and read[len(epoch) :] != epoch


@pytest.mark.parametrize("flag", ["--continue-datasets", ""])
def test_a_restart_after_a_change_matches_an_unbroken_run(flag):
    _, saved = run("--data-path 3 a 1 b --train-iters 100", 0, 50)
    changed = "--data-path 1 a 2 b 4 c --train-iters 2000"
    unbroken, _ = run(f"{changed} --continue-datasets", 50, 400, saved)
    before, later = run(f"{changed} --continue-datasets", 50, 123, saved)
    assert before + run(f"{changed} {flag}", 123, 400, later)[0] == unbroken


@pytest.mark.parametrize("change", ["", "--train-iters 120", "--data-path 6 a 2 moved", "--continue-datasets"])
def test_what_leaves_the_order_alone_resumes_silently(change):
    for end in ("bin", "idx"):
        shutil.copy(f"b.{end}", f"moved.{end}")
    flags = "--data-path 3 a 1 b --split 1 --train-iters 100"
    data = open_data(f"{flags} {change}", saved=run(flags, 0, 50)[1])
    assert rows(data.train, 50, 100) == run(flags, 50, 100)[0] and not data.notices


@pytest.mark.parametrize(
    ("change", "cause", "bridged"),
    [
        ("--data-path 1 a 1 b", "weights differ", True),
        ("--data-path 3 a 1 c", "c is new.*b is gone", True),
        ("--train-iters 5000", "asks for 5,000 samples where it asked for 100", True),
        ("--seed 5", "--seed was 1234 and is 5", False),
        ("--seq-length 9", "--seq-length was 8 and is 9", False),
        ("--split 9,1", "--split gives other sequences of a", False),
    ],
)
def test_a_changed_order_is_refused_with_the_ways_on(change, cause, bridged):
    flags = "--data-path 3 a 1 b --split 1 --train-iters 100"
    _, saved = run(flags, 0, 50)
    with pytest.raises(UserError, match=f"{cause}.*--allow-data-change") as error:
        open_data(f"{flags} {change}", saved=saved)
    assert ("--continue-datasets" in str(error.value)) == bridged
    if not bridged:
        with pytest.raises(UserError, match="cannot bridge"):
            open_data(f"{flags} {change} --continue-datasets", saved=saved)
    data = open_data(f"{flags} {change} --allow-data-change", saved=saved)
    assert rows(data.train, 50, 60) == run(f"{flags} {change}", 50, 60)[0]
    assert "may be repeated" in data.notices[0]


def test_a_cyclic_order_depends_on_the_layout():
    flags = "--data-path a --dataloader-type cyclic --global-batch-size 2"
    saved = open_data(flags).describe(4)
    with pytest.raises(UserError, match=r"cyclic over 1 ranks.*cyclic over 2 ranks"):
        open_data(flags, ranks=2, saved=saved)


def test_mock_data_may_run_longer_but_not_become_files():
    _, saved = run("--mock-data", 0, 5)
    assert run("--mock-data --train-iters 99", 5, 10, saved)[0] == run("--mock-data", 5, 10)[0]
    with pytest.raises(UserError, match="the data was --mock-data and is files"):
        run("--data-path a", 5, 10, saved)


def _train_twice(first, second):
    """What this rank's engine was fed over both runs, by iteration."""
    fed, step = {}, Engine.step

    def recording(self, batches, iteration, rates):
        fed[len(fed) + 1] = [(*b.tokens[0].tolist(), int(b.labels[0, -1])) for b in batches]
        return step(self, batches, iteration, rates)

    Engine.step = recording
    main(first)
    with pytest.raises(UserError, match="Resuming would change the sample order"):
        main(second)
    main([*second, "--continue-datasets"])
    return fed


def test_the_trainer_continues_a_new_blend_from_its_checkpoint(capsys):
    job = f"{JOB} --vocab-size 204000 --hidden-size 2 --global-batch-size 4 --lr 0.001 --split 1"
    job += " --save run --load run --save-interval 100 --override-opt-param-scheduler"
    first = words(f"{job} --data-path 3 a 1 b --train-iters 3")
    second = words(f"{job} --data-path 1 a 2 b 1 c --train-iters 6")
    by_rank = run_ranks(2, _train_twice, first, second)
    batches = {i: [row for turn in zip(*(fed[i] for fed in by_rank)) for row in turn] for i in range(1, 7)}
    read = [row for batch in batches.values() for row in batch]
    for name, count in (("a", 12), ("b", 9), ("c", 3)):
        assert of(name, read) == alone(name)[:count]

    capsys.readouterr()
    dump_samples.main([*second, "--iteration", "5"])
    shown = [line for line in capsys.readouterr().out.splitlines() if line[0].isdigit()]
    assert [*map(int, " ".join(shown).split())] == [token for row in batches[5] for token in row]
    with pytest.raises(UserError, match="before the data changed"):
        dump_samples.main([*second, "--iteration", "2"])


@pytest.mark.parametrize("source", ["--data-path 1 a 1 b", "--data-path a b", "--data-path a", "--mock-data"])
def test_a_resume_with_a_smaller_batch_reads_on_in_the_same_order(source):
    unbroken, _ = run(f"{source} --global-batch-size 8 --train-iters 20", 0, 104)
    _, saved = run(f"{source} --global-batch-size 8 --train-iters 20", 0, 48)
    for start in (48, 96):  # and again from a later checkpoint
        data = open_data(f"{source} --split 1 --global-batch-size 4 --train-iters 20", saved=saved, reach=104)
        assert rows(data.train, start, 104) == unbroken[start:] and not data.notices
        saved = data.describe(96)


def test_a_smaller_batch_that_changes_the_epochs_is_refused_at_once_or_continued():
    first, saved = run("--data-path 1 a 1 b --global-batch-size 80 --train-iters 20", 0, 480)
    flags = "--data-path 1 a 1 b --split 1 --global-batch-size 4 --train-iters 20"
    with pytest.raises(UserError, match=r"asks for 536 samples where it asked for 1,600.*--continue-datasets"):
        open_data(flags, saved=saved, reach=536)
    data = open_data(f"{flags} --continue-datasets", saved=saved, reach=536)
    assert rows(data.train, 480, 536) == run("--data-path 1 a 1 b --train-iters 1600", 480, 536)[0]
    assert len(data.notices) == 1 and not set(first) & set(rows(data.train, 480, 536))


def test_a_smaller_batch_without_a_record_or_with_too_little_data_is_refused_at_once():
    with pytest.raises(UserError, match=r"ends at sample 900, and its data at 10\. Give --train-samples 10"):
        open_data("--data-path a", reach=900)
    assert len(open_data("--data-path a --allow-data-change", reach=900).train.samples) >= 900
    with pytest.raises(UserError, match="it has 10 samples, and the run needs 11"):
        open_data("", datasets=([[1] * 9] * 10, None, None), reach=11)


def _resume_with_half_the_batch(job):
    main([*job, "--global-batch-size", "4", "--exit-interval", "2"])
    main([*job, "--global-batch-size", "2", "--override-opt-param-scheduler"])


def test_the_trainer_finishes_a_blend_that_is_resumed_with_a_smaller_batch():
    corpus("a", 10), corpus("b", 10, first=300)
    job = words(f"{JOB} --vocab-size 600 --lr 0.01 --train-iters 4 --data-path 1 a 1 b --split 1")
    job += words("--save run --load run --save-interval 9")
    run_ranks(1, _resume_with_half_the_batch, job)
    progress = open_checkpoint("run", None, hub=False).progress
    assert (progress["iteration"], progress["consumed_train_samples"]) == (4, 12)


def test_a_longer_context_never_repeats_text_unasked():
    def longer(blend, start, stop, saved):
        flags = f"--data-path {blend} --seq-length 16 --train-iters 100 --extend-context"
        return run(flags, start, stop, saved)

    short, saved = run("--data-path a --train-iters 200", 0, 100)
    for blend in ("a", "1 a 1 b --continue-datasets"):
        with pytest.raises(UserError, match=r"a has been read in samples of another length.*--allow-data-change"):
            longer(blend, 50, 60, saved)
    long, resting = longer("b --continue-datasets", 50, 70, saved)
    labels = [token for sample in short + long for token in sample[1:]]
    assert len(set(labels)) == len(labels)
    assert longer("b", 60, 70, resting)[0] == long[10:]
    with pytest.raises(UserError, match="a has been read in samples of another length"):  # nor when it comes back
        longer("1 a 1 b --continue-datasets", 70, 80, resting)
    allowed, later = longer("a --allow-data-change", 50, 70, saved)
    assert longer("a", 60, 70, later)[0] == allowed[10:]
