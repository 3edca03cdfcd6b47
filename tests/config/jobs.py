"""Command lines for the tests of flags, plans and examples."""

import re
import shlex
from pathlib import Path

import pytest

from megatron.config import parse
from megatron.errors import UserError

ROOT = Path(__file__).parents[2]
SMALL = (
    "--num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16 "
    "--micro-batch-size 2 --lr 1e-3 --train-iters 2 --mock-data --tokenizer-type NullTokenizer --vocab-size 128"
)


def job(flags="", world=1):
    return parse(shlex.split(f"{SMALL} {flags}"), world)


def refusal(flags, world=1):
    with pytest.raises(UserError) as caught:
        job(flags, world)
    return str(caught.value)


def launch_script(path):
    """The words of a file in the reference's launch-flags, and the world size that its header gives."""
    header, body = path.read_text().split("\n", 1)
    return shlex.split(body), int(re.search(r"world size (\d+)", header)[1])


def without(words, *flags):
    """`words` less these flags and their values."""
    kept, dropping = [], False
    for word in words:
        dropping = word in flags if word.startswith("--") else dropping
        if not dropping:
            kept.append(word)
    return kept
