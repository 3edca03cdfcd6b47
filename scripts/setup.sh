#!/usr/bin/env bash
# Installs the project into .venv in the checkout. Arguments are extras, such as "dev". A second run does nothing.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
extras=${1:-}
stamp=".venv/installed-${extras:-base}"
[ -f "$stamp" ] && [ "$stamp" -nt pyproject.toml ] && exit 0

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "megatron-domino needs Python 3.11 or later. Name one with PYTHON, as in PYTHON=python3.12." >&2
    exit 1
fi
echo "Installing into .venv. The first time, this takes a few minutes." >&2
[ -x .venv/bin/pip ] || "$python" -m venv .venv
.venv/bin/pip install --quiet torch==2.13.0
.venv/bin/pip install --quiet --editable ".${extras:+[$extras]}"
touch "$stamp"
