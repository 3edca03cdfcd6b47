#!/usr/bin/env bash
# Mixtral 8x7B's shape on 32 GPUs (NNODES=4), with one expert on each GPU of a machine. Later flags win.
#
#   NNODES=4 examples/mixture_of_experts.sh --data-path corpus_text_document --tokenizer-model tokenizer.model
#
# ZeRO 3 shards each expert across the machines. The small attention weights are sharded inside a machine only.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"

train "${LLAMA[@]}" \
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 \
    --group-query-attention --num-query-groups 8 --rotary-base 1000000 \
    --num-experts 8 --moe-router-topk 2 --moe-aux-loss-coeff 1e-2 --moe-router-dtype fp32 \
    --seq-length 4096 --max-position-embeddings 32768 \
    --tokenizer-type Llama2Tokenizer --vocab-size 32000 \
    --expert-model-parallel-size 8 --zero-stage 3 --attention-weight-sharding ep --bf16 \
    --micro-batch-size 1 --global-batch-size 256 --train-iters 250000 \
    --lr 1e-4 --min-lr 1e-5 --lr-decay-style cosine --lr-warmup-fraction 0.002 --adam-beta2 0.95 --weight-decay 0.1 \
    --log-interval 10 --log-throughput --eval-interval 1000 --eval-iters 10 --save-interval 1000 \
    "$@"
