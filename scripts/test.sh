#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest: "-m slow" runs the SLURM, install, download and kill tests.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh dev
exec .venv/bin/python -m pytest "$@"
