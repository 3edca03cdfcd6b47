"""Any `.idx` or blend file gives samples or one message, within a cap on memory and time."""

import json
import resource
import signal
import struct
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from megatron.config.data import DataConfig
from megatron.config.run import RunConfig
from megatron.data.indexed import OLD_HEADER, OLD_MAGIC
from megatron.data.separators import pad_is_separator
from megatron.data.splits import DataSplits, Resume
from megatron.data.tokenizers import Tokenizer
from megatron.errors import UserError
from megatron.tools.merge_datasets import merge
from tests.data.helpers import read, write
from tests.ranks import run_ranks

MEMORY, SECONDS = 2**28, 10  # for one example
SEQUENCES = [[1, 2, 3], [4], [5, 6], [7, 8, 9, 10]]
EDGES = st.sampled_from([0, 1, 2, 4, 5, 20, 2**20, 2**31 - 1, 2**31, 2**32, 2**61, 2**62, 2**63 - 1, 2**63, 2**64 - 1])


def samples(count, **flags):
    config = DataConfig(split=None if "per_split_data_args_path" in flags else "1", eod_mask_loss=True, **flags)
    splits = DataSplits(config, RunConfig(micro_batch_size=1, seed=0), 2, None, 1)
    sets = splits.build("train", count, Resume()).values()
    pad_is_separator(splits.files, Tokenizer(16, 15, 14, list, str))
    return [each[i].ids.tolist() for each in sets for i in range(min(count, len(each)))]


def _old_layout():
    lengths = [len(sequence) for sequence in SEQUENCES]
    tables = [range(5), np.cumsum([0, *lengths]), lengths, range(5)]
    return OLD_HEADER.pack(OLD_MAGIC, 1, 8, 2, 4, 4, 5) + np.concatenate(tables).astype("<i8").tobytes()


@st.composite
def indexes(draw):
    """A good index in either layout, with fields set to edge values, and stretches changed, dropped or added."""
    old = draw(st.booleans())
    index = bytearray(_old_layout() if old else Path("good.idx").read_bytes())
    fields = [*range(8, len(index), 8)] if old else [9, 17, 18, 26, *range(34, len(index), 4)]
    for at, value, width in draw(
        st.lists(st.tuples(st.sampled_from(fields), EDGES, st.sampled_from([1, 4, 8])), max_size=3)
    ):
        index[at : at + width] = struct.pack("<Q", value)[:width]
    for at, cut, new in draw(
        st.lists(st.tuples(st.integers(0, 200), st.integers(0, 9), st.binary(max_size=9)), max_size=1)
    ):
        index[at : at + cut] = new
    return bytes(index)


def index_gives_the_tokens_of_its_bin(index):
    Path("x.idx").write_bytes(index)
    drawn = samples(8, data_path=("x",))
    assert len(drawn) == 8 and {token for sample in drawn for token in sample} <= set(range(1, 11))
    merge(["x"], "merged")
    assert [token for document in read("merged") for sequence in document for token in sequence] == [*range(1, 11)]


WORDS = st.one_of(
    st.sampled_from(["good", "x", "1", "0.5", "1e-320", "1e308", "0", "-1", "nan", "inf", "1_0", "0,5", "9" * 5000]),
    st.sampled_from(["#", "\\", ".", "..", "/", "", "\0", "\ufeff", "good.idx", "x" * 5000, "good/x", "\ud800", "*["]),
    st.text(st.characters(exclude_characters="/"), max_size=4),
)
BLENDS = st.lists(WORDS, max_size=5) | st.lists(
    st.tuples(st.floats(0).map(str), st.sampled_from(["good", "x"])), min_size=1, max_size=4
).map(lambda pairs: [word for pair in pairs for word in pair])
VALUES = st.recursive(st.none() | st.booleans() | st.floats() | WORDS, partial(st.lists, max_size=3), max_leaves=4)
OBJECTS = st.fixed_dictionaries({"train": BLENDS | BLENDS.map(" ".join)}) | st.dictionaries(
    st.sampled_from(["train", "valid", "Test"]), BLENDS | VALUES
)
TEXTS = st.builds(str.join, st.sampled_from([" ", "\n", "\r\n", "\t"]), BLENDS)
JSON = OBJECTS.map(json.dumps) | st.sampled_from(["[" * 10**4, '{"train":' * 10**4, '{"train": ' + "9" * 5000 + "}"])


@st.composite
def files(draw, texts):
    content = draw(texts).encode(draw(st.sampled_from(["utf-8"] * 6 + ["utf-8-sig", "utf-16"])), "surrogatepass")
    for at, new in draw(st.lists(st.tuples(st.integers(0, 40), st.binary(max_size=2)), max_size=1)):
        content = content[:at] + new + content[at + 1 :]
    return content


def blend_gives_samples(flag, content):
    Path("blend").write_bytes(content)
    assert all(len(sample) == 3 for sample in samples(8, **{flag: "blend"}))


TARGETS = {  # the files, their check, and one good file
    "idx": (indexes(), index_gives_the_tokens_of_its_bin, _old_layout()),
    "text blend": (files(TEXTS), partial(blend_gives_samples, "data_args_path"), b"1 good 2 x"),
    "JSON blend": (files(JSON), partial(blend_gives_samples, "per_split_data_args_path"), b'{"train": "x"}'),
}


def _too_slow(*_):
    raise AssertionError(f"one example took over {SECONDS} s")


@contextmanager
def capped():
    """For one example, since Hypothesis keeps the earlier ones in memory."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + MEMORY, limits[1]))
    signal.signal(signal.SIGALRM, _too_slow)
    signal.alarm(SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def _fuzz(name, examples):
    @settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
    )
    @given(TARGETS[name][0])
    @example(TARGETS[name][2])
    def check(content):
        try:
            with capped(), warnings.catch_warnings(action="error", category=RuntimeWarning):
                TARGETS[name][1](content)
            outcomes.add("read")
        except UserError as error:
            assert "\n" not in str(error) and len(str(error)) < 2000
            outcomes.add("refused")

    outcomes = set()
    check()
    return outcomes


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="the cap on memory needs Linux")
@pytest.mark.parametrize("examples", [100, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", TARGETS)
def test_any_file_gives_samples_or_one_message(name, examples):
    for prefix in ("good", "x"):
        write(prefix, [[sequence] for sequence in SEQUENCES], "<u2")
    assert run_ranks(1, _fuzz, name, examples, timeout=1200) == [{"read", "refused"}]
