#!/usr/bin/env bash
# Continues pretraining a Hugging Face model, then exports it to OUT/hf_ITERATION. Later flags win.
#
#   examples/continue_from_hf.sh MODEL OUT --data-path corpus_text_document
#
# MODEL is a folder or hf://OWNER/NAME; it supplies the model's flags and the tokenizer. Run the same command
# again after an interruption: once OUT/checkpoints holds a checkpoint, the run resumes from it.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"

if (($# < 2)) || [[ $1 == --* || $2 == --* ]]; then
    echo "usage: $0 MODEL OUT [FLAGS...]" >&2
    exit 2
fi
model=$1 out=$2
shift 2

train \
    --pretrained-checkpoint "$model" --load "$out/checkpoints" --save "$out/checkpoints" --save-interval 500 \
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model "$model" \
    --seq-length 2048 --attention-dropout 0 --hidden-dropout 0 \
    --use-distributed-optimizer --bf16 \
    --micro-batch-size 2 --global-batch-size 256 --train-iters 2000 \
    --lr 3e-5 --min-lr 3e-6 --lr-decay-style cosine --lr-warmup-fraction 0.05 --adam-beta2 0.95 --weight-decay 0.1 \
    --log-interval 10 --log-throughput --eval-interval 500 --eval-iters 10 \
    "$@"

# A run that stopped early is exported too, so each export is named by its iteration.
tracker=$out/checkpoints/latest_checkpointed_iteration.txt
if [[ -f $tracker && ! " $* " =~ \ --(dry-run|help|compare-splits)\  && ${NODE_RANK:-0} == 0 ]]; then
    iteration=$(<"$tracker")
    [[ -d $out/hf_$iteration ]] ||
        megatron-convert-checkpoint --load "$out/checkpoints" --ckpt-step "$iteration" --save "$out/hf_$iteration" --to hf
fi
