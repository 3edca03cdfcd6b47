"""What a cluster's file system, and other jobs on it, do to a run's folder."""

import shutil

import pytest
import torch.distributed as dist

from megatron.checkpoint import open_checkpoint
from megatron.errors import UserError
from megatron.tools.train_tokenizer import main as train_tokenizer
from tests.checkpoint.runs import GPT, RUN, SHAPE, keeping, names, train, words
from tests.ranks import run_ranks


def load_own_view(views):
    with pytest.raises(UserError, match="Rank 1 finds another checkpoint than rank 0"):
        train(GPT, "--load", views[dist.get_rank()])


def test_ranks_that_find_different_checkpoints_stop(tmp_path):
    train(GPT, *keeping(tmp_path / "run", 1), "--exit-interval 1")
    shutil.copytree(tmp_path / "run", tmp_path / "stale")
    train(GPT, *keeping(tmp_path / "run", 1), "--exit-interval 1")
    run_ranks(2, load_own_view, [tmp_path / "run", tmp_path / "stale"])


def test_an_evaluation_leaves_the_training_jobs_save_in_flight_alone(tmp_path):
    train(GPT, *keeping(run := tmp_path / "run"), "--exit-interval 2")
    (run / "iter_0000004.0123abcd.partial").mkdir()
    train(GPT, *keeping(run), "--skip-train --eval-iters 1")
    assert "iter_0000004.0123abcd.partial" in names(run)


def test_retention_drops_a_link_and_keeps_what_it_points_to(tmp_path):
    train(GPT, *keeping(run := tmp_path / "run"), "--exit-interval 2")
    (run / "iter_0000002").rename(tmp_path / "archive")
    (run / "iter_0000002").symlink_to(tmp_path / "archive")
    train(GPT, *keeping(run), "--save-retain-interval 4")
    assert names(run) == ["iter_0000004", "latest_checkpointed_iteration.txt"]
    assert "checkpoint.json" in names(tmp_path / "archive")


def test_a_damaged_tokenizer_file_is_named(tmp_path):
    (tmp_path / "text.txt").write_text("the cat sat on the mat\n" * 20)
    kind = "--tokenizer-type GPT2BPETokenizer"
    train_tokenizer(words(kind, "--vocab-size 262 --input", tmp_path / "text.txt", "--output-prefix", tmp_path / "bpe"))
    files = "--vocab-file", tmp_path / "bpe/vocab.json", "--merge-file", tmp_path / "bpe/merges.txt"
    train(SHAPE, RUN, kind, *files, *keeping(tmp_path / "run"), "--exit-interval 2")
    (merges,) = (tmp_path / "run").glob("iter_*/tokenizer/*.txt")
    merges.write_bytes(merges.read_bytes()[:-4])
    with pytest.raises(UserError, match=f"{merges.name} is damaged"):
        open_checkpoint(str(tmp_path / "run")).tensors  # noqa: B018
