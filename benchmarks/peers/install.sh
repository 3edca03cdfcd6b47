#!/usr/bin/env bash
# Create .venv-peers, the environment in which benchmarks/overlap.py runs DeepSpeed Domino and Megatron-Core.
# It has the same PyTorch as .venv, so that every contender calls the same kernels.
set -euo pipefail
cd "$(dirname "$0")/../.."

torch_version=$(.venv/bin/python -c 'from importlib.metadata import version; print(version("torch").split("+")[0])')
.venv/bin/python -m venv .venv-peers
# First and alone: asked for by a peer, torch would come in its newest release.
.venv-peers/bin/pip install "torch==$torch_version"
DS_BUILD_OPS=0 .venv-peers/bin/pip install "torch==$torch_version" deepspeed==0.20.3 megatron-core==0.16.1
