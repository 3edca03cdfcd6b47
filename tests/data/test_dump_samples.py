import re

import pytest

from megatron.errors import UserError
from megatron.tools import dump_samples, preprocess_data
from tests.data.helpers import JOB, corpus, open_data, read, words


@pytest.mark.parametrize("sampler", ["single", "cyclic"])
def test_an_iteration_is_the_batch_that_the_ranks_read(sampler, capsys):
    documents = {name: read(corpus(name, first=first)) for name, first in (("a", 0), ("b", 10_000))}
    flags = f"--data-path 1 a 1 b --step-batch-size-schedule '0:2 48:4' --dataloader-type {sampler}"
    dump_samples.main(words(f"{JOB} {flags} --data-parallel-size 2 --iteration 5"))
    shown = {0: [], 1: []}
    for block in capsys.readouterr().out.split("=== ")[1:]:
        rank, name = re.match(r"sample \d+ on data-parallel rank (\d): sample \d+ of (\w)", block).groups()
        ids = []
        for document, low, high, text in re.findall(r"document (\d+) .* tokens (\d+) to (\d+) .*\n(.*)", block):
            assert documents[name][int(document)][0][int(low) : int(high)] == [*map(int, text.split())]
            ids += map(int, text.split())
        shown[int(rank)].append(ids[:-1])
    for rank in (0, 1):  # three batches of 2 and one of 4 come first
        assert shown[rank] == [b.tokens[0].tolist() for b in open_data(flags, rank=rank, ranks=2).train.take(10, 4)]


def test_text_is_shown_without_terminal_codes(trained, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("red \x1b[31m alert\n")
    tokenizer = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {trained}/bpe"
    preprocess_data.main(words(f"--input a.txt --output-prefix a {tokenizer}"))
    dump_samples.main(words(f"--data-path a_text_document --seq-length 40 --train-iters 1 --iteration 1 {tokenizer}"))
    assert "\nred \\x1b[31m alert\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--iteration 11", "past the run's last, 10"),
        ("--iteration 1 --count 3", "drop --part and --count"),
        ("--part test", "reads no test samples"),
        ("--part valid --split 1,1 --eval-iters 1 --multiple-validation-sets", "--validation-set with one of: a"),
    ],
)
def test_refusals(flags, message):
    corpus("a")
    with pytest.raises(UserError, match=message):
        dump_samples.main(words(f"{JOB} --data-path a {flags}"))
