"""Samples text from a checkpoint. See docs/checkpoints.md."""

from megatron.errors import run_command
from megatron.tools.generate import main

if __name__ == "__main__":
    run_command(main)
