"""Trains a SentencePiece or byte-level BPE tokenizer. See docs/data.md."""

from megatron.errors import run_command
from megatron.tools.train_tokenizer import main

if __name__ == "__main__":
    run_command(main)
