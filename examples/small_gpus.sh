#!/usr/bin/env bash
# Llama 3 at 8B parameters on four GPUs of 24 GiB, such as RTX 4090s. Later flags win.
#
#   examples/small_gpus.sh --data-path corpus_text_document --tokenizer-model FOLDER
#
# The master weights and Adam's moments lie in the host's memory, of which they take 90 GiB.
set -euo pipefail
GPUS_PER_NODE=${GPUS_PER_NODE:-4}
source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"

train "${LLAMA[@]}" \
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 \
    --group-query-attention --num-query-groups 8 --rotary-base 500000 \
    --seq-length 4096 --max-position-embeddings 8192 \
    --tokenizer-type HuggingFaceTokenizer --vocab-size 128256 \
    --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --sequence-parallel --bf16 \
    --optimizer-cpu-offload --recompute-activations \
    --micro-batch-size 1 --global-batch-size 64 --train-iters 10000 \
    --lr 3e-5 --min-lr 3e-6 --lr-decay-style cosine --lr-warmup-fraction 0.01 --adam-beta2 0.95 --weight-decay 0.1 \
    --log-interval 10 --log-throughput --eval-interval 500 --eval-iters 10 --save-interval 500 \
    "$@"
