#!/usr/bin/env bash
#SBATCH --job-name=prepare-data
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#
# Tokenizes a folder of JSON Lines files as a job array, and merges the parts into OUT/corpus.bin and OUT/corpus.idx:
#
#   job=$(sbatch --parsable --array=0-15 examples/prepare_data.sbatch IN OUT \
#       --tokenizer-type HuggingFaceTokenizer --tokenizer-model FOLDER)
#   sbatch --dependency=afterok:$job --wrap "megatron-merge-datasets --input OUT/parts --output-prefix OUT/corpus"
#
# The array counts from 0 in steps of 1. Task I of N takes files I, I + N, ..., so any N covers them all, and
# without SLURM one process does. Flags after OUT go to megatron-preprocess-data.
set -euo pipefail

if (($# < 2)) || [[ ! -d $1 ]]; then
    echo "usage: sbatch --array=0-N $0 FOLDER_OF_JSONL OUT [FLAGS...]" >&2
    exit 2
fi
shopt -s nullglob
files=("$1"/*.jsonl*) out=$2
task=${SLURM_ARRAY_TASK_ID:-0} tasks=${SLURM_ARRAY_TASK_COUNT:-1}
if ((${#files[@]} == 0)); then
    echo "$1 holds no .jsonl file, plain or compressed" >&2
    exit 1
fi
if ((${SLURM_ARRAY_TASK_MAX:-0} != tasks - 1)); then
    echo "give --array=0-$((tasks - 1)): with gaps in the array, some files would be left out" >&2
    exit 1
fi
shift 2

mkdir -p "$out/parts"
for ((at = task; at < ${#files[@]}; at += tasks)); do
    megatron-preprocess-data --input "${files[at]}" --output-prefix "$out/parts/$(printf %06d "$at")" \
        --append-eod --workers "${SLURM_CPUS_PER_TASK:-1}" "$@"
done
