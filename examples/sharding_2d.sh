#!/usr/bin/env bash
# A 13B Llama on a (data, model) mesh of 2 x 4 GPUs. More machines lengthen the data axis. Later flags win.
#
#   examples/sharding_2d.sh --data-path corpus_text_document --tokenizer-model tokenizer.model
#
# Every matrix is cut over both axes. Activations are cut by batch over the first and by hidden over the second.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"

train "${LLAMA[@]}" \
    --num-layers 40 --hidden-size 5120 --ffn-hidden-size 13824 --num-attention-heads 40 \
    --seq-length 4096 --max-position-embeddings 4096 \
    --tokenizer-type Llama2Tokenizer --vocab-size 32000 \
    --spmd-2d-sharding 4 --bf16 \
    --micro-batch-size 2 --global-batch-size 1024 --train-iters 250000 \
    --lr 3e-4 --min-lr 3e-5 --lr-decay-style cosine --lr-warmup-fraction 0.008 --adam-beta2 0.95 --weight-decay 0.1 \
    --log-interval 10 --log-throughput --eval-interval 1000 --eval-iters 10 --save-interval 1000 \
    "$@"
