"""Converts a checkpoint to Hugging Face's format or to ours. See docs/checkpoints.md."""

from megatron.errors import run_command
from megatron.tools.convert_checkpoint import main

if __name__ == "__main__":
    run_command(main)
