"""Joins .bin/.idx pairs. See docs/data.md."""

from megatron.errors import run_command
from megatron.tools.merge_datasets import main

if __name__ == "__main__":
    run_command(main)
