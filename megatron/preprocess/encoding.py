"""Tokenises chunks of records on several processes, and gives the results back in order.

Processes, not the libraries' own threads: parsing JSON and turning ids into arrays hold the interpreter's lock, and
would cap a large machine. Only a few chunks per worker are in flight, so memory does not depend on the input's size.
"""

import multiprocessing
import os
import signal
import sys
import threading
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from typing import TypeVar

import numpy as np

from megatron.config.data import TokenizerConfig
from megatron.data.tokenizers import Tokenizer, build_tokenizer
from megatron.errors import UserError
from megatron.preprocess.inputs import Span
from megatron.preprocess.long_texts import in_pieces
from megatron.preprocess.records import Chunk, texts_of
from megatron.preprocess.writer import token_type

T = TypeVar("T")
LONG = 1 << 23  # characters in a document that may take a gigabyte to tokenise


@dataclass(frozen=True)
class Encoded:
    keys: list[tuple[np.ndarray, np.ndarray, np.ndarray]]  # for each key, the arguments of `TokenWriter.add`
    bad: list[tuple[int, str]]  # line numbers and reasons


def _encode(tokenizer: Tokenizer, chunk: Chunk, keys: tuple[str, ...], append_eod: bool) -> Encoded:
    columns = [(array("i"), array("i"), array("i")) for _ in keys]
    bad = []

    def encode(text: str) -> "array[int]":
        return in_pieces(tokenizer.encode, text) if tokenizer.piecewise else array("i", tokenizer.encode(text))

    for number, record, _ in chunk:
        try:
            documents = [[ids for ids in map(encode, texts) if ids] for texts in texts_of(record, keys)]
        except ValueError as error:
            bad.append((number, str(error)))
            continue
        for sequences, (tokens, lengths, counts) in zip(documents, columns):
            if append_eod and sequences:
                sequences[-1].append(tokenizer.eod)
            for ids in sequences:
                tokens.extend(ids)
                lengths.append(len(ids))
            counts.append(len(sequences))
    dtype = token_type(tokenizer.size)
    return Encoded([(np.array(t, dtype), np.array(n, np.int64), np.array(c, np.int64)) for t, n, c in columns], bad)


def _start_worker() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow_parent() -> None:
        # The pool's workers would wait for ever on the queue of a parent that was killed.
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


_workers_tokenizer = cache(build_tokenizer)


def _encode_in_worker(config: TokenizerConfig, chunk: Chunk, keys: tuple[str, ...], append_eod: bool) -> Encoded:
    return _encode(_workers_tokenizer(config), chunk, keys, append_eod)


def encode_chunks(
    chunks: Iterator[tuple[Span, Chunk]],
    tokenizer: Tokenizer,
    config: TokenizerConfig,
    keys: tuple[str, ...],
    append_eod: bool,
    workers: int,
) -> Generator[tuple[Span, Encoded], None, None]:
    """`tokenizer` is that of `config`. One worker, or an input of one chunk, needs no other process.

    A long document always goes to a worker: a tokenizer that runs out of memory aborts, and the parent can say why.
    """
    first = list(islice(chunks, 2))
    work = partial(_encode_in_worker, config, keys=keys, append_eod=append_eod)
    if workers > 1 and len(first) > 1:
        yield from in_workers(chain(first, chunks), work, workers)
        return
    for span, chunk in chain(first, chunks):
        if _longest(chunk)[0] > LONG:
            yield from in_workers([(span, chunk)], work, 1)
        else:
            yield span, _encode(tokenizer, chunk, keys, append_eod)


def _longest(chunk: Chunk) -> tuple[int, int]:
    """The size and number of its longest record."""
    return max(((size, number) for number, _, size in chunk), default=(0, 0))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def in_workers(
    chunks: Iterable[tuple[Span, Chunk]], work: Callable[[Chunk], T], workers: int, start_method: str = "spawn"
) -> Generator[tuple[Span, T], None, None]:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context(start_method), _start_worker)
    in_flight: deque[tuple[Span, tuple[int, int], Future[T]]] = deque()

    def oldest() -> tuple[Span, T]:
        encoded = in_flight[0][2].result()
        return in_flight.popleft()[0], encoded

    try:
        for span, chunk in chunks:
            in_flight.append((span, _longest(chunk), pool.submit(work, chunk)))
            if len(in_flight) >= 8 * workers:
                yield oldest()
        while in_flight:
            yield oldest()
    except (BrokenProcessPool, MemoryError):
        fix = "Lower --workers, or give the job more memory."
        for span, (size, number), _ in sorted(in_flight, key=lambda each: each[1])[-1:]:
            if size > LONG:
                fix = (
                    f"The document at {span.place(number)} has {size:,} characters. Cut it up, give the job more "
                    "memory, or leave it out with a lower --max-document-chars and --skip-bad-lines."
                )
        raise UserError(f"A worker died, most likely for lack of memory. {fix}") from None
    finally:
        pool.shutdown(cancel_futures=True)
