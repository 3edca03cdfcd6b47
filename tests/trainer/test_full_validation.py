"""`--skip-train --full-validation`: the loss of a whole file, against transformers on one process."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from megatron.api import Recipe, UserError
from megatron.api import train as train_with
from megatron.engine.meter import MemoryMeter
from megatron.engine.step import Engine
from megatron.parallel.mesh import Mesh
from megatron.tools.convert_checkpoint import main as convert
from megatron.tools.dump_samples import main as dump
from megatron.tools.preprocess_data import main as preprocess
from megatron.tools.selfcheck.compare import CPU, Case
from tests.checkpoint.runs import LLAMA_STYLE, SHAPE, TOKENS, keeping, rows, train, words
from tests.data.helpers import open_data, read, write
from tests.ranks import run_ranks

LENGTH, TOKENS_IN_FILE = 12, 12 * 12 + 6  # 13 samples, the last with 5 labels
TRAINING = (
    f"{SHAPE} {LLAMA_STYLE} {TOKENS} --seq-length {LENGTH} --micro-batch-size 2 --train-iters 4 --lr 0.01 "
    "--init-method-std 0.3 --make-vocab-size-divisible-by 8 --eval-iters 1 --eval-interval 2"
)
WHOLE = "--skip-train --full-validation"


def their_loss(model, ids, length):
    """The mean over every token but the first, in windows that overlap by one."""
    model, total = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), 0.0
    for start in range(0, len(ids) - 1, length):
        window = torch.tensor([ids[start : start + length + 1]])
        with torch.no_grad():
            total += model(window, labels=window).loss.item() * (window.shape[1] - 1)
    return total / (len(ids) - 1)


class Trained:
    def __init__(self, folder, *more):
        self.run, self.ids = folder / "run", np.random.default_rng(0).integers(50, size=TOKENS_IN_FILE).tolist()
        self.file = write(folder / "file", [[part.tolist()] for part in np.split(np.array(self.ids), [7, 7, 36, 90])])
        self.flags = (TRAINING, *more, "--train-data-path", self.file, "--valid-data-path", self.file)
        train(*self.flags, *keeping(self.run))
        convert(words("--load", self.run, "--save", folder / "hf", "--to hf"))
        self.hf, self.loss = folder / "hf", their_loss(folder / "hf", self.ids, LENGTH)
        self.command = ("--load", self.run, WHOLE, "--valid-data-path", self.file)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return Trained(tmp_path_factory.mktemp("dense"))


def score(folder, *flags, world=1, **own):
    metrics = folder / "scores.jsonl"
    argv = words(*flags, "--metrics-file", metrics)
    train_with(argv, **own) if world == 1 else run_ranks(world, train_with, argv)
    return rows(metrics, "valid_loss")[-1]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("world", "flags"),
    [
        (1, ""),
        (1, "--finetune --micro-batch-size 5 --global-batch-size 10 --dataloader-type cyclic --eval-iters 0"),
        (3, "--micro-batch-size 2"),
        (2, "--tensor-model-parallel-size 2 --micro-batch-size 2"),
        slow(2, "--context-parallel-size 2"),
        slow(4, "--pipeline-model-parallel-size 2 --micro-batch-size 3 --eval-global-batch-size 12"),
        slow(3, "--zero-stage 3 --micro-batch-size 20"),
    ],
)
def test_the_loss_is_transformers_in_any_layout(dense, tmp_path, world, flags):
    row = score(tmp_path, *dense.command, flags, world=world)
    print(f"{world} ranks, {flags}: {row['valid_loss']:.9f}, transformers' {dense.loss:.9f}")
    assert row["valid_tokens"] == TOKENS_IN_FILE - 1
    assert row["valid_loss"] == pytest.approx(dense.loss, abs=1e-6, rel=0)


@pytest.mark.parametrize(("world", "flags"), [(1, "--micro-batch-size 3"), slow(2, "--expert-model-parallel-size 2")])
def test_experts_drop_no_token(tmp_path, world, flags):
    sparse = Trained(tmp_path, "--num-experts 4 --moe-expert-capacity-factor 0.5")
    row = score(tmp_path, *sparse.command, flags, world=world)
    assert row["valid_loss"] == pytest.approx(sparse.loss, abs=1e-6, rel=0)


def test_a_hugging_face_model_is_scored_at_its_longest(dense, tmp_path, capsys):
    row = score(tmp_path, *dense.command, "--load", dense.hf, TOKENS)
    assert row["valid_loss"] == pytest.approx(dense.loss, abs=1e-6, rel=0)
    out, err = capsys.readouterr()
    assert f"lm loss PPL: {np.exp(row['valid_loss']):.6E} | tokens: 149 |" in out and "at --seq-length 12" in err
    assert re.search(r"gradients +0 B.*\n +optimizer moments +0 B", err)


def test_scoring_holds_only_the_weights():
    config = Case(1, "--skip-train --load anywhere --hidden-size 256").config
    with MemoryMeter(CPU) as meter:
        engine = Engine(config, Mesh(config, CPU, alone=True))
    assert 1 <= meter.live / (8 * engine.params_held) < 1.1


def test_a_loss_of_ones_own_is_not_reported_and_own_samples_count_once(dense, tmp_path):
    samples = np.stack([dense.ids[start : start + LENGTH + 1] for start in range(0, 7 * LENGTH, LENGTH)])
    recipe = Recipe(loss=lambda cross_entropy, log_sum_exp, labels: cross_entropy + log_sum_exp.square())
    flags = "--load", dense.run, WHOLE, "--micro-batch-size 4"
    row = score(tmp_path, *flags, recipe=recipe, datasets=(None, samples, None))
    assert row["valid_tokens"] == 7 * LENGTH
    assert row["valid_loss"] == pytest.approx(their_loss(dense.hf, dense.ids[:85], LENGTH), abs=1e-6, rel=0)


def test_a_sampled_score_does_not_depend_on_how_the_checkpoint_is_loaded(dense, tmp_path):
    flags = *dense.flags, "--load", dense.run, "--skip-train"
    resumed, tuned = (score(tmp_path, *flags, how)["valid_loss"] for how in ("--lr 5", "--finetune"))
    assert resumed == tuned


def test_during_training_it_changes_nothing_else(dense, tmp_path):
    train(*dense.flags, *keeping(tmp_path / "run"), "--full-validation --test-data-path", dense.file)
    metrics = tmp_path / "run.jsonl"
    assert [row["loss"] for row in rows(metrics)] == [row["loss"] for row in rows(f"{dense.run}.jsonl")]
    early, *last = [row["valid_loss"] for row in rows(metrics, "valid_loss")]
    last += [row["test_loss"] for row in rows(metrics, "test_loss")]
    assert last == pytest.approx([dense.loss] * 3, abs=1e-6, rel=0) and early != last[0]


@pytest.mark.parametrize("length", [1, 3, 8, 19, 20, 64])
def test_every_token_of_every_file_is_a_label_once(tmp_path, length):
    first = write(tmp_path / "a", [[[1, 2, 3], []], [[]], [list(range(4, 21))]])
    second = write(tmp_path / "b", [[[101]], [list(range(102, 110))]])
    flags = f"{WHOLE} --seq-length {length} --micro-batch-size 2 --dataloader-inter-document-masking"
    labels, starts = [], set()
    for rank in range(3):
        data = open_data(f"{flags} --valid-data-path 9 {first} 1 {second} 2 {first}", rank=rank, ranks=3)
        for batch in data.valid_sets[""].batches(0, len(data.valid_sets[""].samples), 12):
            counted = batch.loss_mask.bool()
            assert torch.equal(batch.tokens[counted] + 1, batch.labels[counted])
            labels += batch.labels[counted].tolist()
            starts |= set(batch.tokens[counted & (batch.position_ids == 0)].tolist())
        assert "reads each valid file once" in " ".join(data.notices)
        data.close()
    assert sorted(labels) == [*range(2, 21), *range(102, 110)]
    assert starts == {4, 102, *range(1, 20, length), *range(101, 109, length)}


def test_dump_samples_shows_a_share_of_a_file(tmp_path, capsys):
    file = write(tmp_path / "a", [[[1, 2]], [[3, 4, 5]], [[6, 7, 8]], [[9]]])
    dump(words(WHOLE, "--seq-length 3 --part valid --split 1,2,1 --data-path", file))
    assert capsys.readouterr().out == "[3, 4, 5, 6]\n[6, 7, 8, 0]\n"


def test_bad_input(dense, tmp_path):
    small = write(tmp_path / "small", [[[1, 2, 3]]] * 3)
    cases = [
        (("--load", dense.run, WHOLE, "--mock-data"), "--mock-data has none"),
        (("--load", dense.run, WHOLE, "--train-data-path", dense.file), "no data to evaluate. Pass --valid-data-path"),
        (("--load", dense.run, WHOLE, "--data-path", small), "valid part of .*small empty.* or pass --valid-data-path"),
        (("--load", dense.run, "--skip-train --data-path", small), "or pass --valid-data-path"),
        ((*dense.command, "--load", tmp_path / "typo"), "typo holds no checkpoint, and --skip-train needs one"),
        ((*dense.command, "--valid-data-path", write(tmp_path / "one", [[[1]]])), "one token of .*one"),
    ]
    for flags, message in cases:
        with pytest.raises(UserError, match=message):
            train(*flags)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_models_on_real_text(tmp_path, name):
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())[:6000]
    (tmp_path / "text.jsonl").write_text(
        "".join(json.dumps({"text": half}) + "\n" for half in (text[:999], text[999:]))
    )
    tokenizer = "--tokenizer-type HuggingFaceTokenizer --append-eod --workers 1 --tokenizer-model", f"hf://{name}"
    preprocess(words("--input", tmp_path / "text.jsonl", "--output-prefix", tmp_path / "text", *tokenizer))
    file = tmp_path / "text_text_document"
    ids = [token for document in read(file) for sequence in document for token in sequence]
    length = next(n for n in range(100, 200) if math.gcd(math.ceil((len(ids) - 1) / n), 6) == 1 and (len(ids) - 1) % n)
    wanted = their_loss(name, ids, length)
    for world, flags in [(1, ""), (3, ""), (2, "--tensor-model-parallel-size 2 --micro-batch-size 2")]:
        row = score(
            tmp_path, "--load", name, WHOLE, "--valid-data-path", file, "--seq-length", length, flags, world=world
        )
        print(
            f"{name}, {len(ids)} tokens by {length}, {world} ranks: {row['valid_loss']:.8f}, transformers' {wanted:.8f}"
        )
        assert row["valid_tokens"] == len(ids) - 1
        assert row["valid_loss"] == pytest.approx(wanted, abs=1e-5, rel=0)
