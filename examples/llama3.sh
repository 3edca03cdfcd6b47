#!/usr/bin/env bash
# Llama 3 at 8B parameters on 8 GPUs, or at 70B on 64 (NNODES=8). Later flags win.
#
#   examples/llama3.sh 8b --data-path corpus_text_document --tokenizer-model FOLDER
#
# At micro-batch 1 each sample is cut in two along its sequence, and one half computes while the other communicates.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"

case ${1:-} in
    8b)
        size=(--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32
              --tensor-model-parallel-size 2 --lr 3e-4 --min-lr 3e-5) ;;
    70b)
        size=(--num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --num-attention-heads 64
              --tensor-model-parallel-size 8 --pipeline-model-parallel-size 4 --lr 1.5e-4 --min-lr 1.5e-5) ;;
    *) echo "usage: $0 8b|70b [FLAGS...]" >&2; exit 2 ;;
esac
shift

train "${size[@]}" "${LLAMA[@]}" \
    --group-query-attention --num-query-groups 8 --rotary-base 500000 \
    --seq-length 8192 --max-position-embeddings 8192 \
    --tokenizer-type HuggingFaceTokenizer --vocab-size 128256 \
    --sequence-parallel --use-distributed-optimizer --bf16 \
    --micro-batch-size 1 --global-batch-size 512 --train-iters 250000 \
    --lr-decay-style cosine --lr-warmup-fraction 0.008 --adam-beta2 0.95 --weight-decay 0.1 \
    --log-interval 10 --log-throughput --eval-interval 1000 --eval-iters 10 --save-interval 1000 \
    "$@"
