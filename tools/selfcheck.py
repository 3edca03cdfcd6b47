"""Checks a machine or a cluster before it is trusted with a run. See docs/selfcheck.md."""

from megatron.errors import run_command
from megatron.tools.selfcheck import main

if __name__ == "__main__":
    run_command(main)
