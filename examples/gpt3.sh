#!/usr/bin/env bash
# GPT-3, from 125M to 13B parameters, for 300B tokens on 8 GPUs. Later flags win, so any of these can be overridden.
#
#   examples/gpt3.sh 1.3b --data-path corpus_text_document --vocab-file vocab.json --merge-file merges.txt
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"

case ${1:-} in
    125m) layers=12 hidden=768  heads=12 batch=256  lr=6.0e-4 min_lr=6.0e-5 tp=1 micro=16 ;;
    350m) layers=24 hidden=1024 heads=16 batch=256  lr=3.0e-4 min_lr=3.0e-5 tp=1 micro=8 ;;
    760m) layers=24 hidden=1536 heads=16 batch=256  lr=2.5e-4 min_lr=2.5e-5 tp=1 micro=8 ;;
    1.3b) layers=24 hidden=2048 heads=16 batch=512  lr=2.0e-4 min_lr=2.0e-5 tp=1 micro=4 ;;
    2.7b) layers=32 hidden=2560 heads=32 batch=512  lr=1.6e-4 min_lr=1.6e-5 tp=2 micro=4 ;;
    6.7b) layers=32 hidden=4096 heads=32 batch=1024 lr=1.2e-4 min_lr=1.2e-5 tp=4 micro=4 ;;
    13b)  layers=40 hidden=5120 heads=40 batch=1024 lr=1.0e-4 min_lr=1.0e-5 tp=8 micro=2 ;;
    *) echo "usage: $0 125m|350m|760m|1.3b|2.7b|6.7b|13b [FLAGS...]" >&2; exit 2 ;;
esac
shift

train \
    --num-layers $layers --hidden-size $hidden --num-attention-heads $heads \
    --seq-length 2048 --max-position-embeddings 2048 \
    --tokenizer-type GPT2BPETokenizer \
    --tensor-model-parallel-size $tp --use-distributed-optimizer --bf16 \
    --micro-batch-size $micro --global-batch-size $batch --train-iters $((300000000000 / (batch * 2048))) \
    --lr $lr --min-lr $min_lr --lr-decay-style cosine --lr-warmup-fraction 0.00125 \
    --adam-beta2 0.95 --weight-decay 0.1 \
    --log-interval 10 --log-throughput --eval-interval 1000 --eval-iters 10 --save-interval 1000 \
    "$@"
