import json
import threading
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from megatron.data.samples import FileSamples
from megatron.errors import UserError
from megatron.trainer.main import main
from tests.data.helpers import JOB, corpus, open_data, rows, words, write
from tests.ranks import run_ranks


@pytest.mark.parametrize("source", ["--mock-data", "--data-path 1 a 2 b"])
def test_a_global_batch_is_the_same_in_every_layout(source):
    corpus("a"), corpus("b", first=10_000)
    flags = f"{source} --global-batch-size 12"
    expected = torch.cat([batch.tokens for batch in open_data(flags).train.take(24, 12)])
    by_rank = [open_data(f"{flags} --micro-batch-size 2", rank=r, ranks=3).train.take(24, 12) for r in range(3)]
    assert torch.equal(torch.cat([batch.tokens for turn in zip(*by_rank) for batch in turn]), expected)
    assert len({tuple(row) for row in expected.tolist()}) == 12


def test_a_late_start_replays_nothing_and_the_next_batch_is_read_ahead(monkeypatch):
    corpus("a")
    loader = open_data("--data-path a --train-iters 5000").train
    seen, read = [], FileSamples.__getitem__
    monkeypatch.setattr(
        FileSamples, "__getitem__", lambda self, i: seen.append((i, threading.current_thread())) or read(self, i)
    )
    loader.take(4000, 2)
    loader._ahead[1].result()
    # An earlier test's loader may still be reading ahead.
    own = threading.current_thread(), loader._reader.submit(threading.current_thread).result()
    seen = [(i, thread) for i, thread in seen if thread in own]
    assert [i for i, _ in seen] == [4000, 4001, 4002, 4003]
    ahead = rows(loader, 4002, 4004)
    loader._ahead[1].result()
    assert [i for i, _ in seen[4:]] == [4004, 4005]
    assert rows(loader, 4002, 4005)[:2] == ahead  # not what was read ahead
    loader.close()
    assert all(thread is not threading.current_thread() and not thread.is_alive() for _, thread in seen)


def test_batches_reach_the_device_with_the_limits_of_their_documents():
    (batch,) = open_data("--mock-data --reset-attention-mask", device="meta").train.take(0, 1)
    assert {batch.tokens.device.type, batch.labels.device.type, batch.loss_mask.device.type} == {"meta"}
    assert (batch.position_ids.device.type, batch.first_keys.device.type) == ("meta", "meta")
    (host,) = open_data("--mock-data --reset-attention-mask").train.take(0, 1)
    lengths = [row.unique(return_counts=True)[1].tolist() for row in host.first_keys]
    assert batch.limits == (sum(map(len, lengths)), max(map(max, lengths))) and host.limits is None
    assert (batch.tokens.dtype, batch.loss_mask.dtype, batch.first_keys.dtype) == (torch.long, torch.float, torch.long)


def test_mock_data_counts_and_follows_the_seed():
    data = open_data("--mock-data --vocab-size 50 --seq-length 64 --eval-iters 10")
    samples = rows(data.train, 0, 10)
    steps = [(a, b) for sample in samples for a, b in pairwise(sample)]
    assert all(b == a + 1 or 49 in (a, b) for a, b in steps)
    assert any(b == 49 and a != 48 for a, b in steps)
    assert samples != rows(data.valid_sets[""], 0, 10)
    assert samples != rows(open_data("--mock-data --vocab-size 50 --seq-length 64 --seed 1").train, 0, 10)


def test_cyclic_passes_are_whole_and_differ():
    corpus("a", 10), corpus("b", 10, first=10_000)
    loader = open_data("--data-path a b --split 1 --train-iters 1000 --dataloader-type cyclic").train
    length = len(loader.samples)
    first, second = rows(loader, 0, length), rows(loader, length, 2 * length)
    assert first != second and sorted(first) == sorted(second) and len(set(first)) == length


def test_evaluation_wraps_and_training_does_not():
    corpus("a", 20)
    data = open_data("--data-path a --split 1,1 --eval-iters 1")
    length = len(data.valid_sets[""].samples)
    assert rows(data.valid_sets[""], length, length + 2) == rows(data.valid_sets[""], 0, 2)
    assert data.test is None
    with pytest.raises(UserError, match="training data ends"):
        data.train.take(len(data.train.samples), 1)


def own(item, flags=""):
    return open_data(f"--vocab-size 10 --train-iters 1 {flags}", datasets=([item], None, None)).train.take(0, 1)[0]


def test_document_masks():
    ids = [9, 1, 2, 9, 9, 3, 4, 9, 5]
    batch = own(ids, "--eod-mask-loss --reset-position-ids --reset-attention-mask")
    assert batch.loss_mask.tolist() == [[0, 1, 1, 0, 0, 1, 1, 0]]
    assert batch.position_ids.tolist() == [[0, 0, 1, 2, 0, 0, 1, 2]]
    assert batch.first_keys.tolist() == [[0, 1, 1, 1, 4, 5, 5, 5]]
    plain = own(ids)
    assert (plain.loss_mask.tolist(), plain.position_ids.tolist(), plain.first_keys) == ([[1] * 8], [[*range(8)]], None)


def test_masks_at_sequence_bounds_need_no_eod():
    write("a", [[[i] * 3] for i in range(20)])
    for batch in open_data("--data-path a --split 1 --train-iters 5 --dataloader-inter-document-masking").train.take(
        0, 5
    ):
        tokens = batch.tokens[0].tolist()
        assert batch.first_keys[0].tolist() == [tokens.index(token) for token in tokens]
        assert batch.position_ids[0].tolist() == [i - tokens.index(token) for i, token in enumerate(tokens)]


def test_padding_is_masked_and_replaced():
    batch = own([1, 2, 7, 7, 3, 4, 5, 6, 7], "--null-tokenizer-pad-id 7")
    assert batch.tokens.tolist() == [[1, 2, 0, 0, 3, 4, 5, 6]]
    assert batch.labels.tolist() == [[2, 0, 0, 3, 4, 5, 6, 0]]
    assert batch.loss_mask.tolist() == [[1, 0, 0, 1, 1, 1, 1, 0]]


ONES, PACKED = {"tokens": [1] * 8, "labels": [1] * 8}, "--dataloader-inter-document-masking"


def test_labels_of_minus_100_are_masked():
    batch = own(ONES | {"labels": [-100, 2, -100, 3, 4, 5, 6, -100], "loss_mask": [0.5] * 8})
    assert batch.labels.tolist() == [[0, 2, 0, 3, 4, 5, 6, 0]]
    assert batch.loss_mask.tolist() == [[0, 0.5, 0, 0.5, 0.5, 0.5, 0.5, 0]]


@pytest.mark.parametrize("bounds", [[0, 3, 7, 8], [0, 3, 7], torch.tensor([0, 3, 3, 7, 8, 8], dtype=torch.int32)])
def test_packed_examples_give_their_bounds(bounds):
    batch = own(ONES | {"cu_seqlens": bounds}, PACKED)
    assert batch.first_keys.tolist() == [[0, 0, 0, 3, 3, 3, 3, 7]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 1, 2, 3, 0]]


def test_rope_reads_a_datasets_positions_but_not_the_flags():
    flags = "--position-embedding-type rope --reset-position-ids"
    given, counted = own(ONES | {"position_ids": [5] * 8}, flags), own([9] * 9, flags)
    assert given.own_positions and given.position_ids.tolist() == [[5] * 8]
    assert counted.position_ids.tolist() == [[*range(8)]]
    assert not open_data(f"--mock-data --train-iters 1 {flags}").train.take(0, 1)[0].own_positions


@pytest.mark.parametrize("datasets", [[[1] * 9] * 4, (iter([]), None, None), torch.ones(3, 9)])
def test_datasets_are_three_with_a_length_and_indexing(datasets):
    with pytest.raises(UserError, match=r"must be \(train, valid, test\)"):
        open_data("--train-iters 1", datasets=datasets)


def test_own_dataset_of_dictionaries():
    item = {"tokens": torch.arange(8), "labels": torch.ones(8, dtype=torch.int32), "loss_mask": [0.5] * 8}
    batch = own(item)
    assert (batch.tokens.tolist(), batch.labels.tolist()) == ([[*range(8)]], [[1] * 8])
    assert (batch.loss_mask.tolist(), batch.labels.dtype) == ([[0.5] * 8], torch.long)


@pytest.mark.parametrize(
    ("item", "flags", "message"),
    [
        ([1] * 8, "", "train sample 0 must be 9 whole numbers"),
        ([1.5] * 9, "", "must be 9 whole numbers"),
        ({"input_ids": [1] * 9}, "", "needs 'tokens' and 'labels'"),
        (ONES | {"tokens": [-100] * 8}, "", "token id -100"),
        (ONES | {"labels": [-1] * 8}, "", "token id -1"),
        (ONES | {"loss_masks": [1] * 8}, "", "key 'loss_masks', which nothing reads"),
        (ONES | {"cu_seqlens": [0, 8]}, "", "Pass --dataloader-inter-document-masking"),
        (ONES, PACKED, "needs .idx files or 'cu_seqlens'"),
        *((ONES | {"cu_seqlens": bad}, PACKED, "rise from 0") for bad in ([], [3, 8], [0, 5, 4], [0, 9], [0, 1.5], 4)),
        ([1] * 9, "--train-iters 2", "has 1 samples, and the run needs 2"),
        ([1] * 9, "--mock-data", "--mock-data cannot be used together"),
    ],
)
def test_own_dataset_refusals(item, flags, message):
    with pytest.raises(UserError, match=message):
        own(item, flags)


@pytest.mark.parametrize("token", [128, -1])
def test_an_id_outside_the_padding_is_refused_at_start_up(token):
    write("a", [[[1] * 200 + [token]]])
    with pytest.raises(UserError, match=f"a.bin has token id {token}, outside .* 100"):
        open_data("--data-path a --split 1 --vocab-size 100")


def hidden_from_the_probe(token):
    tokens = [1] * 40_000
    tokens[1500:1510] = [token] * 10
    write("a", [[tokens]])
    return open_data("--data-path a --split 1 --vocab-size 100 --seq-length 1000")


def test_an_id_outside_the_padding_is_refused_in_its_batch():
    with pytest.raises(UserError, match=r"a\.bin \(train sample \d+\) has token id 128"):
        hidden_from_the_probe(128).train.take(0, 39)


def test_an_id_inside_the_padding_is_refused_too():
    with pytest.raises(UserError, match="has token id 101, outside the tokenizer's 100 ids"):
        hidden_from_the_probe(101).train.take(0, 39)
    assert open_data("--data-path a --split 1 --vocab-size 100 --allow-tokenizer-change --seq-length 1000").train.take(
        0, 39
    )


def test_an_older_null_tokenizers_end_of_document_is_read_unless_a_mask_would_miss_it():
    write("a", [[[99] * 20 + [100]]] * 3)
    flags = "--data-path a --split 1 --vocab-size 100"
    assert any(100 in row for row in rows(open_data(flags).train, 0, 10))
    with pytest.raises(UserError, match=r"has token id 100.*--null-tokenizer-eod-id"):
        open_data(f"{flags} --eod-mask-loss")


def test_a_quoted_blend_may_be_longer_than_a_file_name():
    corpus("a")
    assert len(open_data(["--data-path", "1 a " * 70]).describe(0)["plan"]["datasets"]) == 70


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_a_list_of_paths_in_utf_16_is_refused(encoding):
    Path("blend").write_text("1 a", encoding)
    with pytest.raises(UserError, match="--data-args-path blend is not UTF-8"):
        open_data("--data-args-path blend")


def test_validation_sets_are_kept_apart():
    corpus("t"), corpus("a", first=10_000), corpus("b", first=20_000)
    flags = "--train-data-path t --eval-iters 5 --valid-data-path"
    sets = open_data(f"{flags} 1 a 9 b --multiple-validation-sets").valid_sets
    assert list(sets) == ["a", "b"]
    for name, loader in sets.items():
        assert rows(loader, 0, 5) == rows(open_data(f"{flags} {name}").valid_sets[""], 0, 5)
    named = f"{flags} a b --multiple-validation-sets --validation-set-names web"
    assert list(open_data(f"{named} code").valid_sets) == ["web", "code"]
    with pytest.raises(UserError, match="needs 2 different names"):
        open_data(named)


def _validation_losses(*runs):
    job = f"{JOB} --vocab-size 600 --lr 0.01 --train-iters 2 --eval-interval 1 --eval-iters 2 --train-data-path a"
    found = []
    for number, paths in enumerate(runs):
        main(words(f"{job} --metrics-file {number}.jsonl --valid-data-path {paths}"))
        logged = map(json.loads, Path(f"{number}.jsonl").read_text().splitlines())
        found.append([(row.get("valid_set"), row["valid_loss"]) for row in logged if "valid_loss" in row])
    return found


def test_the_trainer_reports_for_each_validation_set_the_loss_that_it_has_alone():
    corpus("a", 10), corpus("b", 10, first=300)
    ((both, a, b),) = run_ranks(1, _validation_losses, "a b --multiple-validation-sets", "a", "b")
    assert len(a) >= 2 and a != b
    assert both == [row for (_, x), (_, y) in zip(a, b, strict=True) for row in (("a", x), ("b", y))]


def test_own_validation_data_is_tried_at_start_up():
    with pytest.raises(UserError, match="valid sample 0 must be 9 whole numbers"):
        open_data("--train-iters 1 --eval-iters 1", datasets=([[1] * 9], [[1] * 8], None))


@pytest.mark.parametrize("length", [5, 50_000], ids=["short", "longer than the probe"])
def test_a_pad_token_that_parts_documents_is_read_and_learned_as_itself(length):
    write("a", [[[1] * length + [7]]] * 20 + [[[1] * length]])
    flags = f"--data-path a --split 1 --vocab-size 10 --seq-length {min(length, 4000)}"
    data = open_data(f"{flags} --null-tokenizer-pad-id 7")
    assert "a.bin parts its documents with the pad id 7" in data.notices[0]
    count = len(data.train.samples)
    assert (read := rows(data.train, 0, count)) == rows(open_data(flags).train, 0, count)
    assert any(7 in row for row in read) and all(batch.loss_mask.all() for batch in data.train.take(0, count))


def test_a_pad_token_that_stands_alone_in_a_sample_is_a_separator():
    ids = [7, 2, 7, 3, 4, 5, 7, 7, 7]
    batch = own(ids, "--null-tokenizer-pad-id 7")
    assert (batch.tokens.tolist(), batch.labels.tolist()) == ([[7, 2, 7, 3, 4, 5, 0, 0]], [[2, 7, 3, 4, 5, 0, 0, 0]])
    assert batch.loss_mask.tolist() == [[1, 1, 1, 1, 1, 0, 0, 0]]
    batch = own(ids, "--null-tokenizer-pad-id 7 --train-on-pad-token")
    assert (batch.tokens.tolist(), batch.labels.tolist()) == ([ids[:-1]], [ids[1:]]) and batch.loss_mask.all()
    assert "--train-on-pad-token has no effect" in open_data("--mock-data --train-on-pad-token").notices[0]


def test_real_padding_is_masked_even_where_it_is_one_token():
    write("a", [[[1] * length + [9] + [7] * (20 - length)] for length in range(1, 21)])
    data = open_data("--data-path a --split 1 --vocab-size 10 --null-tokenizer-pad-id 7")
    batches = data.train.take(0, len(data.train.samples))
    assert not data.notices and all(7 not in each.tokens and 7 not in each.labels for each in batches)
    assert all(torch.equal(each.loss_mask == 0, each.labels == 0) for each in batches)


def test_document_masks_on_data_without_the_end_of_document_are_refused():
    write("bare", [[[1] * 50_000]] * 3), write("ended", [[[1] * 50_000 + [9]]] * 3 + [[[1] * 5000]])
    flags = "--split 1 --vocab-size 10 --eod-mask-loss --reset-attention-mask --data-path"
    assert not open_data(f"{flags} ended").notices
    with pytest.raises(UserError, match=r"bare\.bin do not end in id 9.*--eod-mask-loss and --reset-attention-mask"):
        open_data(f"{flags} ended bare")
