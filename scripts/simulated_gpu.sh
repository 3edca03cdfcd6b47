#!/usr/bin/env bash
# Runs a command on simulated H100s, as in "scripts/simulated_gpu.sh torchrun --nproc-per-node 2 pretrain_gpt.py ...".
# The first run installs PyTorch's CUDA build (5 GB) into .venv-gpu-VERSION. TORCH_VERSION chooses the release, and
# GPU_VENV names an environment that has it already. See docs/simulated-gpu.md.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
if [ $# = 0 ]; then
    echo "Name a command to run, as in: $0 python pretrain_gpt.py FLAGS" >&2
    exit 2
fi

version=${TORCH_VERSION:-2.11.0}
venv=${GPU_VENV:-$root/.venv-gpu-$version}
if [ -z "${GPU_VENV:-}" ] && ! [ "$venv/installed" -nt "$root/pyproject.toml" ]; then
    echo "Installing into $venv. The first time, this takes a few minutes." >&2
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/pip" install --quiet --no-compile "torch==$version" pytest transformers peft --editable "$root"
    touch "$venv/installed"
fi
venv=$(cd "$venv" && pwd)
library=$("$venv/bin/python" "$root/tests/simulated_gpu/build.py")

# Ranks leave their messages here.
SIMGPU_FOLDER=$(mktemp -d -p /dev/shm)
trap 'rm -rf "$SIMGPU_FOLDER"' EXIT
# Each process imports PyTorch, which takes several times as long without bytecode.
unset PYTHONDONTWRITEBYTECODE
# Otherwise the arrays of each Triton launch are new pages, which the system must map and clear.
export MALLOC_MMAP_THRESHOLD_=$((32 << 20)) MALLOC_TRIM_THRESHOLD_=$((256 << 20))
export SIMGPU_FOLDER SIMGPU=${SIMGPU:-values} OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} GLOO_SOCKET_IFNAME=lo
export PATH=$venv/bin:$PATH PYTHONPATH=$root/tests/simulated_gpu/site${PYTHONPATH:+:$PYTHONPATH}:$root
[ "$SIMGPU" = shapes ] || export TRITON_INTERPRET=1
LD_PRELOAD=$library/libcuda.so.1 LD_LIBRARY_PATH=$library TRITON_LIBCUDA_PATH=$library "$@"
