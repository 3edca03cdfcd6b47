"""Shows the samples that a run reads. See docs/data.md."""

from megatron.errors import run_command
from megatron.tools.dump_samples import main

if __name__ == "__main__":
    run_command(main)
