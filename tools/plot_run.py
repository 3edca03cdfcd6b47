"""Plots loss curves and timelines of slices. See docs/tuning.md."""

from megatron.errors import run_command
from megatron.tools.plot_run import main

if __name__ == "__main__":
    run_command(main)
