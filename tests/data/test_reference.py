"""Every file, sample, mask and sampler case that real Megatron made, bit for bit."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from megatron.data.indexed import TokenFile
from megatron.data.sampler import Sampler
from megatron.preprocess import records
from megatron.preprocess.writer import writing
from megatron.tools import dump_samples, merge_datasets, preprocess_data
from tests.data.helpers import open_data, read, rows, words


@pytest.fixture
def data(reference, tmp_path):
    for path in (reference / "data").glob("*.*"):
        (tmp_path / path.name).symlink_to(path)
    return reference / "data"


def same_files(ours, theirs):
    return all(Path(f"{ours}.{end}").read_bytes() == Path(f"{theirs}.{end}").read_bytes() for end in ("bin", "idx"))


def sha256(samples):
    return hashlib.sha256(np.array(samples, "<i8").tobytes()).hexdigest()


@pytest.mark.parametrize("workers", [1, 2])
def test_int32_file(data, workers, monkeypatch):
    monkeypatch.setattr(records, "CHUNK", 500)  # so that both workers get some
    flags = "--input ids_int32.jsonl --tokenizer-type NullTokenizer --vocab-size 128256 --append-eod"
    preprocess_data.main(words(f"{flags} --output-prefix out --workers {workers}"))
    assert same_files("out_text_document", data / "ids_int32_text_document")


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_files_of_downloaded_tokenizers(data, workers, monkeypatch):
    from huggingface_hub import hf_hub_download

    monkeypatch.setattr(records, "CHUNK", 50)
    vocab, merges = (hf_hub_download("openai-community/gpt2", name) for name in ("vocab.json", "merges.txt"))
    gpt2 = f"--tokenizer-type GPT2BPETokenizer --vocab-file {vocab} --merge-file {merges}"
    hub = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model"
    for source, flags, expected in [
        ("corpus_a", gpt2, {"text": "corpus_a"}),
        ("corpus_b", gpt2, {"text": "corpus_b"}),
        ("edge", f"{gpt2} --json-keys text title", {"text": "edge", "title": "edge"}),
        ("corpus_a", f"{hub} hf://openai-community/gpt2", {"text": "corpus_a"}),
        ("corpus_b", f"{hub} hf://HuggingFaceTB/SmolLM2-135M-Instruct", {"text": "corpus_b_smollm2"}),
    ]:
        preprocess_data.main(
            words(f"--input {source}.jsonl --output-prefix o --append-eod --workers {workers} {flags}")
        )
        for key, name in expected.items():
            assert same_files(f"o_{key}_document", data / f"{name}_{key}_document"), (source, flags)


def test_merged_file(data):
    Path("pairs").mkdir()
    for path in data.glob("corpus_[ab]_text_document.*"):
        shutil.copy(path, "pairs")
    merge_datasets.main(words("--input pairs --output-prefix all"))
    assert [
        hashlib.sha256(Path(name).read_bytes()).hexdigest() in (data / "README.md").read_text()
        for name in ("all.bin", "all.idx")
    ] == [True, True]


def test_every_index_is_read_and_written_back(data):
    prefixes = [path.with_suffix("") for path in data.rglob("*.bin") if "tntidx" not in path.name]
    assert len(prefixes) == 8
    for prefix in prefixes:
        file = TokenFile(prefix)
        file.verify()
        with writing(["copy"], file.dtype) as (writer,):
            writer.copy(file, range(file.documents), modes=file.modes is not None)
        assert same_files("copy", prefix), prefix


def test_multimodal_and_2023_files(data):
    assert sum(read("multimodal"), []) == [[1, 2, 3], [4, 5], [6, 7, 8, 9]]  # noqa: RUF017
    assert TokenFile("multimodal").modes.tolist() == [0, 1, 0]
    assert read(data / "v2023/ids_tntidx") == read("ids_int32_text_document")
    assert (data / "v2023/corpus_a_text_document.idx").read_bytes() == Path("corpus_a_text_document.idx").read_bytes()


@pytest.mark.parametrize("number", range(15))
def test_samples(data, number, capsys):
    cases = json.loads((data / "samples.json").read_text())["cases"]
    assert len(cases) == 15
    case, flags = cases[number], f"{cases[number]['flags']} --data-cache-path cache"
    dump_samples.main(words(f"{flags} --part {case['which']} --count {case['length'] + 1}"))
    dumped = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len(dumped) == case["length"]
    assert dumped[:16] == case["first_samples"]
    assert sha256(dumped) == case["sha256_all"]

    # The trainer's loader, from the cache that the tool left.
    data = open_data(flags)
    loader = data.valid_sets[""] if case["which"] == "valid" else getattr(data, case["which"])
    used = case["requested"][("train", "valid", "test").index(case["which"])]
    assert sha256(rows(loader, 0, used)) == case["sha256_requested"]


def test_old_layout_gives_the_same_samples(data):
    loaders = [
        open_data(["--data-path", prefix]).train for prefix in ("ids_int32_text_document", data / "v2023/ids_tntidx")
    ]
    assert rows(loaders[0], 0, 10) == rows(loaders[1], 0, 10)


def test_masks(data):
    cases = json.loads((data / "masks_and_sampler.json").read_text())["masks"]
    assert len(cases) == 6
    for case in cases:
        (batch,) = open_data(f"{case['flags']} --vocab-size 50257").train.take(case["index"], 1)
        for field in ("tokens", "labels", "loss_mask", "position_ids"):
            assert getattr(batch, field)[0].tolist() == case[field], field
        assert (None if batch.first_keys is None else batch.first_keys[0].tolist()) == case.get("first_visible_key")


def test_samplers(data):
    cases = json.loads((data / "masks_and_sampler.json").read_text())["sampler"]
    assert len(cases) == 4
    for case in cases:
        size, ranks = case["micro_batch_size"], case["data_parallel_size"]
        sampler = Sampler(case["dataloader_type"], case["dataset_length"], size, ranks)
        for rank, expected in enumerate(case["micro_batches_by_rank"]):
            assert sampler.micro_batches(case["consumed"], len(expected) * size * ranks, rank) == expected
