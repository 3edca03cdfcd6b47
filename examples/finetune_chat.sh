#!/usr/bin/env bash
# Tunes a chat model with LoRA, asks it a question, and exports the adapter to OUT/adapter_ITERATION. Later flags win.
#
#   examples/finetune_chat.sh chats.jsonl OUT
#
# docs/fine-tuning.md has the formats of the conversations. For another model, add --pretrained-checkpoint. Run the same
# command again after an interruption: once OUT/run holds a checkpoint, the run resumes from it.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"

if (($# < 2)) || [[ $1 == --* || $2 == --* ]]; then
    echo "usage: $0 CONVERSATIONS OUT [FLAGS...]" >&2
    exit 2
fi
conversations=$1 out=$2
shift 2

GPUS_PER_NODE=${GPUS_PER_NODE:-2} train \
    --pretrained-checkpoint hf://HuggingFaceTB/SmolLM2-135M-Instruct \
    --sft --data-path "$conversations" --train-epochs 2 --seq-length 2048 --global-batch-size 16 --lr 2e-4 \
    --lora-rank 16 --tensor-model-parallel-size 2 --save "$out/run" --load "$out/run" --save-interval 100 \
    "$@"

tracker=$out/run/latest_checkpointed_iteration.txt
if [[ -f $tracker && ! " $* " =~ \ --(dry-run|help|compare-splits)\  && ${NODE_RANK:-0} == 0 ]]; then
    megatron-generate --load "$out/run" --chat --prompt "Hello"
    adapter=$out/adapter_$(<"$tracker")
    [[ -d $adapter ]] || megatron-convert-checkpoint --load "$out/run" --save "$adapter" --to peft
fi
