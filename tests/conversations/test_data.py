"""From files of conversations to packs."""

import gzip
import json
import os
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from megatron.config import parse
from megatron.conversations import packs, store
from megatron.conversations.packing import packs_of, shuffled
from megatron.errors import UserError
from megatron.preprocess import records
from megatron.tools import dump_samples
from tests.checkpoint.runs import words
from tests.conversations.helpers import CHATML, job_flags, prepared, random_talks, talk, write_lines

TRAIN = "--train-data-path"


def numbers(samples, indices):
    return [(example.dataset, example.number) for index in indices for example in samples.examples(index)]


@pytest.mark.parametrize("count", [1, 2, 5, 1000])
def test_a_shuffle_is_a_permutation(count):
    assert sorted(shuffled(np.arange(count), count, 7)) == list(range(count))


@pytest.mark.parametrize("kind", ["lognormal", "narrow", "wide"])
def test_packs_hold_each_example_once_and_are_98_percent_full(kind):
    rng = np.random.default_rng(0)
    kinds = {
        "lognormal": rng.lognormal(6, 0.9, 3000),
        "narrow": rng.normal(600, 150, 3000),
        "wide": rng.uniform(1, 2048, 3000),
    }
    lengths = kinds[kind].clip(1, 2048).astype(int)
    found = list(packs_of(lengths.tolist(), 2048))
    assert sorted(index for pack in found for index in pack) == list(range(3000))
    assert max(lengths[pack].sum() for pack in found) <= 2048
    assert lengths.sum() / (2048 * len(found)) >= 0.98


def test_every_container_and_any_number_of_workers_give_the_same_examples(tmp_path, tokenizer, monkeypatch):
    talks = random_talks(30)
    talks[3]["messages"][1]["weight"] = 0  # Parquet gives all other messages a null there
    plain = write_lines(tmp_path / "a.jsonl", talks)
    (tmp_path / "b.json").write_text("\ufeff" + json.dumps(talks, indent=1), newline="\r\n")
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    pyarrow.parquet.write_table(pa.Table.from_pylist(talks), tmp_path / "d.parquet")
    (tmp_path / "e").mkdir()
    write_lines(tmp_path / "e/1.jsonl", talks[:9]), write_lines(tmp_path / "e/2.jsonl", talks[9:])
    expected = prepared(tokenizer, TRAIN, plain).origin
    monkeypatch.setattr(records, "CHUNK", 500)
    for name, workers in [("b.json", 1), ("c.jsonl.gz", 2), ("d.parquet", 1), ("e", 1), ("e/*", 1)]:
        assert prepared(tokenizer, TRAIN, tmp_path / name, "--workers", workers).origin == expected, name


def test_the_cache_is_private_and_notices_a_changed_file_or_template(tmp_path, tokenizer, capsys):
    path = write_lines(tmp_path / "a.jsonl", [talk("red", "cat")])

    def start(*flags):
        return prepared(tokenizer, TRAIN, path, *flags).origin, "Tokenising" in capsys.readouterr().err

    first, _ = start()
    assert start() == (first, False)
    (entry,) = (tmp_path / store.FOLDER).iterdir()
    assert entry.stat().st_mode & 0o077 == 0
    entry.write_bytes(entry.read_bytes()[:-3])
    assert start() == (first, True)
    entry.write_bytes(b"\x07" + entry.read_bytes()[1:])
    with pytest.raises(UserError, match="are damaged"):
        prepared(tokenizer, TRAIN, path).sets["train"][""][0]
    (tmp_path / "t.jinja").write_text("<s>" + CHATML)
    assert start("--chat-template", tmp_path / "t.jinja")[0] != first
    before = path.stat()
    write_lines(path, [talk("red", "dog")])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start()[0] != first


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [', "not valid JSON"),
        ('{"text": "a"}', "a conversation needs the key 'messages'"),
        ('{"messages": [{"role": "bot", "content": "a"}]}', "message 1 of 'messages' has the role 'bot'"),
        ('{"messages": [{"role": "user", "text": "a"}]}', "message 1 of 'messages' has no 'content'"),
        ('{"prompt": "a", "completion": [{"role": "assistant", "content": [{"type": "image"}]}]}', ".* must be text"),
        ('{"prompt": "\\ud800", "completion": "b"}', "the text holds half a character"),
    ],
)
def test_a_bad_line_is_named_or_skipped(tmp_path, tokenizer, line, cause):
    path = tmp_path / "a.jsonl"
    path.write_text(f"{json.dumps(talk('a', 'b'))}\n\n{line}\n")
    with pytest.raises(UserError, match=f"a.jsonl, line 3: {cause}"):
        prepared(tokenizer, TRAIN, path)
    for _ in range(2):  # the second start reads the cache
        assert "1 bad lines" in prepared(tokenizer, TRAIN, path, "--skip-bad-lines").notices[-1]


def test_a_cut_keeps_what_it_can_of_a_turn_and_is_counted(tmp_path, tokenizer):
    talks = [talk("red", "cat " * 60), talk("red " * 60, "cat"), talk("red")]
    found = prepared(tokenizer, TRAIN, write_lines(tmp_path / "a.jsonl", talks))
    assert found.notices[0] == (
        "train: 3 conversations, of which 1 are cut at --seq-length 48 and 2 are left out with nothing to train; "
        "1 packs, 100.0% full"
    )
    assert (found.sets["train"][""][0]["labels"] != -100).tolist() == [False] * 8 + [True] * 40


def test_each_epoch_has_every_example_in_a_new_order_and_the_split_holds_some_out(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(packs, "WINDOW", 16)
    path = write_lines(tmp_path / "a.jsonl", random_talks(50))
    flags = ("--data-path", path, "--split 8,2,0 --train-epochs 2")
    found = prepared(tokenizer, *flags)
    train, valid = found.sets["train"][""], found.sets["valid"][""]
    epoch = found.run.train_samples // 2
    first, second = numbers(train, range(epoch)), numbers(train, range(epoch, 2 * epoch))
    assert first != second and sorted(first) == sorted(second) == [(str(path), n) for n in range(40)]
    assert sorted(numbers(valid, range(len(valid)))) == [(str(path), n) for n in range(40, 50)]
    longer = prepared(tokenizer, *flags, "--train-epochs 3 --global-batch-size 7")
    assert longer.run.train_samples == -(-3 * epoch // 7) * 7
    assert numbers(longer.sets["train"][""], range(2 * epoch)) == first + second
    assert numbers(prepared(tokenizer, *flags, "--seed 1").sets["train"][""], range(5)) != first[:5]


def test_a_blend_draws_packs_by_weight(tmp_path, tokenizer):
    a, b = (write_lines(tmp_path / f"{seed}.jsonl", random_talks(12, seed)) for seed in (1, 2))
    samples = prepared(tokenizer, TRAIN, 3, a, 1, b, "--global-batch-size 40").sets["train"][""]
    assert [samples.examples(index)[0].dataset for index in range(40)].count(str(a)) == 30


def test_memory_does_not_grow_with_the_conversations(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(packs, "WINDOW", 100)
    monkeypatch.setattr(records, "CHUNK", 4000)
    monkeypatch.setattr(store, "_encode", lambda chunk: store.Encoded(b"\0" * 80 * len(chunk), rows(len(chunk)), []))

    def rows(count):
        return np.array([(20 * n, 20, 5, 0) for n in range(count)], store.INDEX)

    def peak(count):
        path = write_lines(tmp_path / f"{count}.jsonl", [{}] * count)
        tracemalloc.start()
        prepared(tokenizer, TRAIN, path)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(10)
    # Under four bytes a conversation, over enough of them that the 100 kB by which peaks vary do not count.
    # Both counts lie just under a power of four, where shuffling takes the fewest rounds.
    assert peak(65_000) - peak(4_000) < 4 * 61_000


def test_megatrons_command_line_has_megatrons_meaning(tmp_path, tokenizer):
    system = {"role": "system", "content": "one"}
    line = {"messages": [system, *talk("red", "cat")["messages"]] * 2}
    flags = (TRAIN, write_lines(tmp_path / "a.jsonl", [line]), "--tokenizer-type SFTTokenizer")
    assert prepared(tokenizer, *flags).notices[0].startswith("train: 2 conversations")
    config = parse(words(*job_flags(tokenizer), *flags, "--train-iters 1"))
    assert config.chat.sft_tokenizer_prompt_format == "nemotron-h-aligned"
    for flag in ("--reset-attention-mask", "--reset-position-ids", "--train-epochs 1"):
        with pytest.raises(UserError, match=flag.split()[0]):
            parse(words(*job_flags(tokenizer), *flags, "--train-iters 1", flag))


def test_dump_samples_shows_the_trained_text(tmp_path, tokenizer, capsys):
    path = write_lines(tmp_path / "a.jsonl", [talk("red\x1b", "cat")])
    dump_samples.main(words(*job_flags(tokenizer), TRAIN, path, "--train-epochs 1 --iteration 1"))
    assert "user\nred\\x1b<|im_end|>\n<|im_start|>assistant\n⟦cat<|im_end|>⟧\n" in capsys.readouterr().out
