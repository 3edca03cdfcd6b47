#!/usr/bin/env bash
#SBATCH --job-name=prepare-data
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#
# Tokenises a corpus in PARTS parts, as a job array. The flags are those of megatron-preprocess-data.
#
#   flags=(--input corpus/ --output-prefix data/corpus --tokenizer-type HuggingFaceTokenizer --tokenizer-model FOLDER)
#   job=$(sbatch --parsable --array=0-15 examples/prepare_data.sbatch 16 "${flags[@]}")
#   sbatch --dependency=afterany:$job examples/prepare_data.sbatch 16 "${flags[@]}"
#
# The second job, which is no array, finishes any part that failed or timed out, and merges them all into
# data/corpus_text_document.bin and .idx. Run alone, with or without SLURM, it does the whole work.
set -euo pipefail

if [[ ! ${1:-} =~ ^[0-9]+$ ]]; then
    echo "usage: sbatch [--array=0-LAST] prepare_data.sbatch PARTS FLAGS..." >&2
    exit 2
fi
exec megatron-preprocess-data --num-parts "$1" ${SLURM_ARRAY_TASK_ID:+--part "$SLURM_ARRAY_TASK_ID"} \
    --workers "${SLURM_CPUS_PER_TASK:-1}" --append-eod "${@:2}"
