#!/usr/bin/env bash
# Sets up .venv, then trains a tokenizer and a small Llama on Python's own help text, on two tensor-parallel ranks
# with hidden communication, and samples from it. Arguments are further flags for the trainer.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh
PATH=$PWD/.venv/bin:$PATH
mkdir -p runs
out=$(mktemp -d runs/quickstart-XXXX)

python - "$out/text.jsonl" <<'PYTHON'
import json, pathlib, sys
from pydoc_data.topics import topics

pathlib.Path(sys.argv[1]).write_text("".join(json.dumps({"text": text}) + "\n" for text in topics.values()))
PYTHON
tokenizer=(--tokenizer-type SentencePieceTokenizer --tokenizer-model "$out/tokenizer.model")
python tools/train_tokenizer.py --input "$out/text.jsonl" --output-prefix "$out/tokenizer" --vocab-size 1024 >/dev/null
python tools/preprocess_data.py --input "$out/text.jsonl" --output-prefix "$out/help" --append-eod --workers 1 \
    "${tokenizer[@]}"

# NCCL wants a GPU for each rank, so with only one, both ranks run on the CPU.
if python -c 'import sys, torch; sys.exit(torch.cuda.device_count() != 1)'; then
    export CUDA_VISIBLE_DEVICES=
fi
OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 pretrain_gpt.py \
    --tensor-model-parallel-size 2 --input-split-dim batch \
    --num-layers 2 --hidden-size 128 --num-attention-heads 4 --group-query-attention --num-query-groups 2 \
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear \
    --seq-length 128 --max-position-embeddings 128 --attention-dropout 0 --hidden-dropout 0 \
    --micro-batch-size 8 --train-iters 600 --lr 3e-3 --min-lr 3e-4 --lr-decay-style cosine --lr-warmup-iters 20 \
    --data-path "$out/help_text_document" --split 90,10,0 "${tokenizer[@]}" \
    --log-interval 50 --eval-iters 4 --metrics-file "$out/metrics.jsonl" \
    --save "$out/checkpoints" --save-interval 600 "$@"

echo "A sample from the model in $out:" >&2
python tools/generate.py --load "$out/checkpoints" --prompt "The function" --max-new-tokens 80 --temperature 0.7
