"""A restart goes on with its run, and a slip in the flags is made good or refused."""

import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest

from megatron.api import Recipe
from megatron.checkpoint import open_checkpoint
from megatron.config import parse
from megatron.config.checkpoint import hub_name
from megatron.config.data import TokenizerConfig
from megatron.data import hub
from megatron.data.tokenizers import build_tokenizer
from megatron.errors import UserError
from megatron.job.origin import find_origin
from megatron.tools import convert_checkpoint, generate, train_tokenizer
from megatron.trainer import main as trainer
from tests.checkpoint.runs import GPT, TOKENS, curve, keeping, names, train, words
from tests.checkpoint.tokenizer_zoo import PROSE
from tests.trainer import jobs

JOB = f"{GPT} --num-layers 1 --micro-batch-size 2 --global-batch-size 2 --train-iters 6 --lr-warmup-iters 2"
ROPE = "--position-embedding-type rope --rotary-base 50 --use-rope-scaling --norm-epsilon 0.1 --disable-bias-linear"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starts") / "base"
    train(JOB, ROPE, *keeping(folder, 1), "--exit-interval 3")
    convert_checkpoint.main(words("--average", folder / "iter_0000002", folder, "--save", folder.with_name("mean")))
    return folder


@pytest.fixture
def run(saved, tmp_path):
    """A run's folder with iterations 1 to 3 of 6."""
    return shutil.copytree(saved, tmp_path / "run")


def iterations(folder):
    return [point[0] for point in curve(folder)]


@pytest.mark.parametrize(
    "start",
    [
        "--no-load-optim",
        "--ckpt-step 2",
        "--load {run}/iter_0000002",
        "--load {saved} --finetune --save {run}/new",
        "--load {saved.parent}/mean --save {run}/new",
        "--pretrained-checkpoint {saved} --finetune --no-load-optim --load {run}/new --save {run}/new",
    ],
)
def test_a_restart_repeats_nothing_that_was_meant_for_the_first_start(saved, run, start):
    unbroken = shutil.copytree(saved, run.with_name("unbroken"))
    train(JOB, *keeping(unbroken, 1), start.format(run=unbroken, saved=saved))
    for stop in (4, 5, 6):
        train(JOB, *keeping(run, 1), start.format(run=run, saved=saved), "--exit-interval", stop)
    assert curve(run) == curve(unbroken) and iterations(run)[-1] == 6


@pytest.mark.slow
def test_every_rank_says_that_a_run_is_unfinished_and_the_restart_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", "1")
    for _ in range(2):
        with jobs.job(tmp_path, 2, "--no-load-optim") as ranks:
            assert ranks.wait() == [75, 75] and "with status 75" in ranks.output and "error" not in ranks.output
    assert open_checkpoint(str(tmp_path / "save")).counters["steps"] == 2


def test_a_restart_without_a_saved_optimizer_keeps_the_schedule(run):
    for _ in range(3):
        train(JOB, *keeping(run, 1), "--no-load-optim --no-save-optim --exit-interval 1")
    assert [point[3] for point in curve(run)] == pytest.approx([0.005, 0.01, 0.0075])


def test_another_attempt_goes_back_again_and_gets_its_own_curve(run):
    pytest.importorskip("tensorboard")
    for attempt in ("--iterations-to-skip 5", "--iterations-to-skip 5 6"):
        train(JOB, *keeping(run, 1), "--ckpt-step 2 --exit-interval 4 --tensorboard-dir", run / "board", attempt)
    assert iterations(run) == [3, 4, 3, 4]
    assert [path.parent.name[:7] for path in (run / "board").rglob("events.*")] == ["from-2-"] * 2


def test_an_attempt_that_trains_otherwise_is_no_restart(run):
    back = JOB, *keeping(run, 1), "--ckpt-step 2 --exit-interval 3"
    train(*back, "--moe-z-loss-coeff 0.1")

    def restarts(*flags, **recipe):
        return find_origin(parse(words(*back, *flags)).replace(**recipe)).restarted

    assert restarts("--moe-z-loss-coeff 0.1 --log-interval 7 --recompute-granularity full")
    assert not restarts()
    assert not restarts("--moe-z-loss-coeff 0.1", own_loss="mine")
    for change in ("--bf16", "--eod-mask-loss", "--reset-attention-mask", "--dataloader-type cyclic"):
        assert not restarts("--moe-z-loss-coeff 0.1", change)


def test_another_fine_tuning_does_not_take_over_the_folder(saved, tmp_path):
    job = JOB, *keeping(tmp_path / "new", 1), "--finetune --exit-interval 1 --load", saved
    train(*job)
    with pytest.raises(UserError, match="already holds iter_0000001"):
        train(*job, "--lr 0.02")


@pytest.mark.parametrize(
    "flags",
    [
        "--load typo",
        "--load typo --save new",
        "--load new --save new --finetune",
        "--load new --save new --extend-vocab",
        "--load typo --save new --pretrained-checkpoint run",
    ],
)
def test_a_missing_checkpoint_is_refused(run, monkeypatch, flags):
    monkeypatch.chdir(run.parent)
    with pytest.raises(UserError, match=r"--load \w+ holds no checkpoint"):
        train(JOB, flags, "--save-interval 1")
    assert names(".") == ["run"]


def test_fine_tuning_needs_a_checkpoint():
    with pytest.raises(UserError, match="--finetune needs --load"):
        parse([*JOB.split(), "--finetune"])


@pytest.mark.parametrize("start", ["--load {}", "--pretrained-checkpoint {}", "--skip-train --load {.parent}/mean"])
def test_a_model_flag_that_is_left_out_comes_from_the_checkpoint(saved, start):
    job = words(JOB, "--eval-iters 1", start.format(saved))
    origin = find_origin(parse(job))
    assert origin.config.model == find_origin(parse([*job, *ROPE.split()])).config.model
    assert origin.config.model.rotary_base == 50 and "--rotary-base 50.0" in origin.notices[0]


def test_a_flag_that_is_given_stands_and_rules_out_its_alternatives(saved):
    job = words(JOB, "--position-embedding-type yarn --rotary-scaling-factor 2 --pretrained-checkpoint", saved)
    model = find_origin(parse(job)).config.model
    assert (model.rope_kind, model.use_rope_scaling, model.rotary_base) == ("yarn", False, 50)


def test_a_schedule_flag_without_effect_does_not_stop_a_resume(run):
    train(JOB, *keeping(run), "--lr-wsd-decay-style cosine --lr-wsd-decay-iters 2 --exit-interval 4")
    assert iterations(run) == [4]


def test_a_resume_does_not_drop_the_runs_own_loss(tmp_path):
    job = words(JOB, *keeping(tmp_path / "run"), "--exit-interval 1")
    trainer.train(job, recipe=Recipe(loss=lambda losses, *_: 2 * losses))
    with pytest.raises(UserError, match=r"this job has the stock loss.*--allow-recipe-change"):
        trainer.train(job)


def test_another_tokenizer_is_refused_and_none_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, lines in {"ours": PROSE[:100], "other": PROSE[100:200]}.items():
        Path("text.txt").write_text("\n".join(lines))
        train_tokenizer.main(words(f"--input text.txt --output-prefix {name} --vocab-size 400"))
    right = Path("ours.model").read_bytes()
    with pytest.raises(UserError, match=r"ours\.model exists"):
        train_tokenizer.main(words("--input text.txt --output-prefix ours --vocab-size 400"))
    assert Path("ours.model").read_bytes() == right

    job = JOB.replace(TOKENS, "--tokenizer-type SentencePieceTokenizer --tokenizer-model ours.model --exit-interval 1")
    train(job, *keeping("run"))
    train(job, *keeping("run"), "--tokenizer-type Llama2Tokenizer")  # the same under another name
    os.replace("other.model", "ours.model")
    for start in ("--load run", "--pretrained-checkpoint run", "--load run --skip-train --eval-iters 1"):
        with pytest.raises(UserError, match=r"id \d+ was .*Restore it from run/iter_0000002/tokenizer/tokenizer"):
            train(job, start)
    export = "--load run --save out --to hf --tokenizer-type SentencePieceTokenizer --tokenizer-model ours.model"
    with pytest.raises(UserError, match=r"id \d+ was .*Drop the tokenizer's flags"):
        convert_checkpoint.main(words(export))
    with pytest.raises(UserError, match="end of document was 2 and is 399"):
        train(job, *keeping("run"), "--tokenizer-type NullTokenizer --vocab-size 400")
    train(job, *keeping("run"), "--allow-tokenizer-change")
    assert iterations("run") == [1, 2, 3]


def test_nothing_that_no_save_wrote_is_deleted(run):
    theirs = [run / name for name in ("iter_0000009.partial", "iter_notes.0123abcd.partial", "iter_0000003/export")]
    for path in theirs:
        path.mkdir()
    train(JOB, *keeping(run, 1), "--save-retain-interval 100")
    assert all(path.exists() for path in theirs) and not (run / "iter_0000004").exists()


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (trainer, "--micro-batch-size 1 --train-iters 1 --lr 1 --load"),
        (trainer, f"{JOB} --pretrained-checkpoint"),
        (trainer, f"{JOB} --tokenizer-type HuggingFaceTokenizer --tokenizer-model"),
        (convert_checkpoint, "--save out --to hf --load"),
        (generate, "--load"),
    ],
)
def test_a_mistyped_path_does_not_go_to_the_hub(tmp_path, monkeypatch, command, flags):
    monkeypatch.chdir(tmp_path)
    for call in ("snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, call, lambda *args, **_: pytest.fail(f"the hub was asked for {args}"))
    with pytest.raises(UserError, match="write hf://checkpoints/secret"):
        command.main(words(flags, "checkpoints/secret"))


@pytest.mark.parametrize(("name", "advised"), [("gpt2", True), ("bert-base-cased", True), ("tokenizer.json", False)])
def test_a_tokenizers_name_without_an_owner_gets_the_advice_too(tmp_path, monkeypatch, name, advised):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="is no folder or file") as refusal:
        build_tokenizer(TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=name))
    assert (f"write hf://{name}." in str(refusal.value)) == advised


def test_a_name_is_the_hubs_by_its_prefix_or_once_it_is_downloaded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert (hub_name("hf://some/model"), hub_name("some/model")) == ("some/model", None)
    assert (hub_name("Qwen/Qwen3-8B"), hub_name("Qwen")) == ("Qwen/Qwen3-8B", None)
    Path("Qwen").mkdir()
    assert hub_name("Qwen/Qwen3-8B") is None
    Path("models--some--model/snapshots").mkdir(parents=True)
    assert hub_name("some/model") == "some/model"
    Path("some").mkdir()
    assert hub_name("some/model") is None


def test_another_users_note_of_a_download_is_not_believed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    assert [hub.once_a_node("request", lambda cached: cached) for _ in range(2)] == [False, False]
