"""Tokenises text into .bin/.idx files. See docs/data.md."""

from megatron.errors import run_command
from megatron.tools.preprocess_data import main

if __name__ == "__main__":
    run_command(main)
