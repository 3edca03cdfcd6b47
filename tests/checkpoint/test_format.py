"""The format itself. `format_N/` is of that version. Every later release must open it, so never remake it."""

import json
import shutil
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal

import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from megatron.checkpoint import files, native, open_checkpoint, versions
from megatron.config.effects import LOGITS, NOTHING, TENSORS
from megatron.config.flag import flag
from megatron.config.model import ModelConfig
from megatron.errors import UserError
from megatron.parallel.shards import Shard
from megatron.parallel.tree import reporting_to
from tests.checkpoint.runs import assert_same, rows, tensors, train

FIXTURE = Path(__file__).parent / "format_1"
EMPTY = {"run_id": "r", "flags": {}, "progress": None, "counters": {}, "data": None, "tokenizer": {}}


def pieces_of_version_1(checkpoint, index):
    for kind, named in index.items():
        for name, record in named.items():
            for piece in record["pieces"]:
                key = f"{kind}/{name}@{','.join(map(str, piece['start']))}"
                yield kind, name, record["shape"], piece["start"], checkpoint / piece["file"], key, piece["xxh3_64"]


def pieces_of_version_3(checkpoint, index):
    sums = {}
    for rank, (size, wanted) in index["files"].items():
        content = (checkpoint / f"rank_{int(rank):05d}.safetensors").read_bytes()
        header = content[8 : 8 + int.from_bytes(content[:8], "little")]
        assert (len(content), xxhash.xxh3_64_hexdigest(header)) == (size, wanted)
        sums[int(rank)] = json.loads(header)["__metadata__"]
    for kind, named in index["tensors"].items():
        for name, number in named.items():
            cut = index["cuts"][number]
            for run, i in ((each, i) for each in cut["runs"] for i in range(each["pieces"])):
                start, rank = [run["start"][0] + i * run["size"][0], *run["start"][1:]], run["rank"] + i * run["step"]
                key = f"{kind}/{name}@{','.join(map(str, start))}"
                yield kind, name, cut["shape"], start, checkpoint / f"rank_{rank:05d}.safetensors", key, sums[rank][key]


def read_by_the_manual(checkpoint):
    """docs/checkpoints.md, followed with none of our code."""
    manifest, index = (json.loads((checkpoint / name).read_text()) for name in ("checkpoint.json", "pieces.json"))
    whole, pieces = {}, {1: pieces_of_version_1, 3: pieces_of_version_3}[manifest["version"]]
    for kind, name, shape, start, file, key, wanted in pieces(checkpoint, index):
        values = load_file(file)[key]
        assert xxhash.xxh3_64_hexdigest(values.numpy().tobytes()) == wanted
        box = tuple(slice(a, a + n) for a, n in zip(start, values.shape))
        whole.setdefault((kind, name), torch.full(shape, torch.nan))[box] = values
    return whole


@pytest.mark.parametrize("version", [1, 3])
def test_each_format_opens_and_is_as_documented(version):
    run = FIXTURE.with_name(f"format_{version}")
    assert native.read_manifest(run / "iter_0000002")["version"] == version
    assert_same(tensors(run), read_by_the_manual(run / "iter_0000002"))


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_each_format_resumes_as_it_did(tmp_path, line_end, version):
    run = shutil.copytree(FIXTURE.with_name(f"format_{version}"), tmp_path / "run")
    for path in run.glob("iter_*/*.json"):
        path.write_text(
            path.read_text() + "\n", encoding="utf-8-sig" if line_end == "\r\n" else "utf-8", newline=line_end
        )
    record = json.loads((run / "expected.json").read_text())
    train(record["flags"], "--load", run, "--metrics-file", tmp_path / "metrics")
    assert [row["loss"] for row in rows(tmp_path / "metrics")] == pytest.approx(record["losses_after"], abs=1e-5)


def grid(draw, whole):
    """A tensor cut into a random grid of shards."""
    edges = [sorted({0, size} | draw(st.sets(st.integers(0, size), max_size=3))) for size in whole.shape]
    spans = [list(pairwise(cuts)) for cuts in edges]
    boxes = [(r, c) for r in spans[0] for c in spans[1]]
    return [Shard("w", tuple(whole.shape), (r[0], c[0]), whole[slice(*r), slice(*c)].clone()) for r, c in boxes]


def write(folder, shards):
    written = [native.write_rank(folder, i, native.pieces_of_shards({"weight": [s]})) for i, s in enumerate(shards)]
    native.write_manifest(folder, written, native.Description(**EMPTY))
    return open_checkpoint(str(folder))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.data(), st.integers(1, 9), st.integers(1, 9), st.sampled_from(list(files.DTYPES.values())))
def test_any_cut_loads_into_any_other(tmp_path_factory, data, height, width, dtype):
    whole = torch.arange(height * width).view(height, width).to(dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "PIECE_BYTES", 40)
        source = write(tmp_path_factory.mktemp("cut"), grid(data.draw, whole))
    shards = grid(data.draw, torch.full_like(whole, -1))
    source.load({"weight": shards})
    assert torch.equal(source.tensors["weight"]["w"].transposed().read(), whole.T)
    assert all(torch.equal(shard.tensor, whole[shard.index]) for shard in shards)


def test_a_rank_reads_only_the_pieces_that_it_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "PIECE_BYTES", 80)
    source, read, sizes = write(tmp_path, [Shard("w", (16, 10), (0, 0), torch.ones(16, 10))]), files.read_tensor, []
    monkeypatch.setattr(files, "read_tensor", lambda *args: sizes.append(args[2]) or read(*args))
    source.load({"weight": [Shard("w", (16, 10), (4, 0), torch.empty(4, 10))]})
    assert sizes == [(2, 10), (2, 10)]


def test_the_index_and_a_ranks_reads_do_not_grow_with_the_ranks(tmp_path):
    """TP 2 under ZeRO, with a matrix cut by rows and two by columns. Reports are merged along the tree."""
    whole, description = torch.arange(256.0).view(64, 4), native.Description(**EMPTY)

    def shards(rank, ranks, source):
        (dp, tp), rows = divmod(rank, 2), 64 // ranks
        boxes = {"up": (32 * tp + rows * dp, 0, rows, 4), "down": (2 * rows * dp, 2 * tp, 2 * rows, 2)}
        boxes["out"] = boxes["down"]
        return [Shard(k, (64, 4), (r, c), source[r : r + n, c : c + m].clone()) for k, (r, c, n, m) in boxes.items()]

    def report(folder, rank, ranks):
        own = native.write_rank(folder, rank, native.pieces_of_shards({"weight": shards(rank, ranks, whole)}))
        return native.Written.merged([own, *(report(folder, other, ranks) for other in reporting_to(rank, ranks))])

    for ranks in (4, 64):
        (folder := tmp_path / str(ranks)).mkdir()
        native.write_manifest(folder, [report(folder, 0, ranks)], description)
        assert [len(cut["runs"]) for cut in json.loads((folder / "pieces.json").read_text())["cuts"]] == [2, 2]
        assert_same(read_by_the_manual(folder), {("weight", name): whole for name in ("up", "down", "out")})
        for other in set(folder.glob("rank_*")) - {folder / "rank_00003.safetensors"}:
            other.unlink()
        open_checkpoint(str(folder)).load({"weight": (own := shards(3, ranks, whole * 0))})
        assert all(torch.equal(shard.tensor, whole[shard.index]) for shard in own)


def test_a_piece_that_several_shards_need_is_read_once(tmp_path, monkeypatch):
    source, read, reads = write(tmp_path, [Shard("w", (4, 2), (0, 0), torch.ones(4, 2))]), files.read_tensor, []
    monkeypatch.setattr(files, "read_tensor", lambda *args: reads.append(args) or read(*args))
    source.load({"weight": [Shard("w", (4, 2), (row, 0), torch.empty(1, 2)) for row in range(4)]})
    assert len(reads) == 1


def test_the_flags_of_version_3_are_those_that_its_release_wrote():
    written = json.loads((FIXTURE.with_name("format_3") / "iter_0000002/checkpoint.json").read_text())["flags"]
    assert written.keys() & versions.model_flags().keys() == versions.FLAGS_OF_VERSION_3


@dataclass(frozen=True, kw_only=True)
class Later(ModelConfig):
    """A later release's model, whose flags are declared like their neighbours."""

    logit_cap: float | None = flag(None, "A new flag.", LOGITS)
    norm_placement: Literal["pre", "post", "both", "parallel"] = flag("pre", "A new choice.", TENSORS)
    embedding_dropout: float = flag(0.0, "It changes only training.", NOTHING)


@pytest.mark.parametrize(
    ("flags", "need"),
    [
        ({"logit_cap": None, "norm_placement": "both", "embedding_dropout": 0.5}, None),
        ({"logit_cap": 30.0}, "--logit-cap 30.0"),
        ({"norm_placement": "parallel"}, "--norm-placement parallel"),
    ],
)
def test_a_release_refuses_a_model_flag_that_came_after_it(tmp_path, flags, need):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(versions, "ModelConfig", Later)
        native.write_manifest(tmp_path, [], native.Description(**EMPTY | {"flags": flags}))
        assert native.read_manifest(tmp_path)["version"] == (4 if need else 3)
        assert open_checkpoint(str(tmp_path)).flags == flags
    if need:
        with pytest.raises(UserError, match=f"has {need}, which this release lacks"):
            open_checkpoint(str(tmp_path))
    else:
        assert open_checkpoint(str(tmp_path)).flags == flags
