"""Tokenises chunks of records on several processes, and gives the results back in order.

Processes, not the libraries' own threads: parsing JSON and turning ids into arrays hold the interpreter's lock, and
would cap a large machine. Only a few chunks per worker are in flight, so memory does not depend on the input's size.
"""

import multiprocessing
import os
import signal
import threading
from array import array
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice

import numpy as np

from megatron.config.data import TokenizerConfig
from megatron.data.inputs import Span
from megatron.data.records import Chunk, texts_of
from megatron.data.tokenizers import Tokenizer, build_tokenizer
from megatron.data.writer import token_type
from megatron.errors import UserError


@dataclass(frozen=True)
class Encoded:
    keys: list[tuple[np.ndarray, np.ndarray, np.ndarray]]  # for each key, the arguments of `TokenWriter.add`
    bad: list[tuple[int, str]]  # line numbers and reasons


def _encode(tokenizer: Tokenizer, chunk: Chunk, keys: tuple[str, ...], append_eod: bool) -> Encoded:
    columns = [(array("i"), array("i"), array("i")) for _ in keys]
    bad = []
    for number, record in chunk:
        try:
            documents = [[ids for ids in map(tokenizer.encode, texts) if ids] for texts in texts_of(record, keys)]
        except ValueError as error:
            bad.append((number, str(error)))
            continue
        for sequences, (tokens, lengths, counts) in zip(documents, columns):
            if append_eod and sequences:
                sequences[-1].append(tokenizer.eod)
            for ids in sequences:
                tokens.fromlist(ids)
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
    chunks: Iterable[tuple[Span, Chunk]],
    tokenizer: Tokenizer,
    config: TokenizerConfig,
    keys: tuple[str, ...],
    append_eod: bool,
    workers: int,
) -> Generator[tuple[Span, Encoded], None, None]:
    """`tokenizer` is that of `config`. One worker, or an input of one chunk, needs no other process."""
    chunks = iter(chunks)
    first = list(islice(chunks, 2))
    if workers == 1 or len(first) < 2:
        for span, chunk in chain(first, chunks):
            yield span, _encode(tokenizer, chunk, keys, append_eod)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
    flying: deque[tuple[Span, Future[Encoded]]] = deque()
    try:
        for span, chunk in chain(first, chunks):
            flying.append((span, pool.submit(_encode_in_worker, config, chunk, keys, append_eod)))
            if len(flying) >= 8 * workers:
                span, oldest = flying.popleft()
                yield span, oldest.result()
        for span, future in flying:
            yield span, future.result()
    except BrokenProcessPool:
        raise UserError(
            "A worker was killed, most likely for memory. Lower --workers or --max-document-chars."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
