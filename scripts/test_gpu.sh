#!/usr/bin/env bash
# Sets up the simulated GPU and runs tests/gpu on it. Arguments go to pytest. TORCH_VERSION and GPU_VENV choose PyTorch,
# as for scripts/simulated_gpu.sh.
set -euo pipefail
cd "$(dirname "$0")/.."

exec scripts/simulated_gpu.sh python -m pytest -o testpaths=tests/gpu "$@"
