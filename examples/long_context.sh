#!/usr/bin/env bash
# Llama 3 8B on sequences of 131,072 tokens, on 8 GPUs. Later flags win.
#
#   examples/long_context.sh --data-path corpus_text_document --tokenizer-model FOLDER
#
# Ulysses gives each rank an eighth of the sequence, and trades it for an eighth of the heads around attention.
# ZeRO 3 shards the weights over the same ranks. Attention stays inside each document, with no dense mask.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"

train "${LLAMA[@]}" \
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 \
    --group-query-attention --num-query-groups 8 --rotary-base 500000 --use-rope-scaling \
    --seq-length 131072 --max-position-embeddings 131072 --reset-attention-mask \
    --tokenizer-type HuggingFaceTokenizer --vocab-size 128256 \
    --context-parallel-size 8 --zero-stage 3 --recompute-granularity full --bf16 \
    --micro-batch-size 1 --global-batch-size 32 --train-iters 2000 \
    --lr 2e-5 --min-lr 2e-6 --lr-decay-style cosine --lr-warmup-fraction 0.05 --adam-beta2 0.95 --weight-decay 0.1 \
    --log-interval 1 --log-throughput --eval-interval 200 --eval-iters 2 --save-interval 200 \
    "$@"
