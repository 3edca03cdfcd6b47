"""The jobs that are timed on one GPU, as trainer flags."""

TP = "--tensor-model-parallel-size"
LLAMA = """--bf16 --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --untie-embeddings-and-output-weights --max-position-embeddings 8192"""
LLAMA_1B = f"""{LLAMA} --num-layers 24 --hidden-size 2048 --num-attention-heads 16 --ffn-hidden-size 5504
    --padded-vocab-size 32000 --seq-length 4096 --micro-batch-size 2"""
LLAMA_8B = f"""{LLAMA} --num-layers 32 --hidden-size 4096 --num-attention-heads 32 --ffn-hidden-size 14336
    --padded-vocab-size 128256 --group-query-attention --num-query-groups 8 --rotary-base 500000 --seq-length 8192
    --micro-batch-size 1"""
# With fewer layers the vocabulary shrinks too, so that the head keeps its share of the time.
LLAMA_8B_SHORT = f"{LLAMA_8B} --num-layers 8 --padded-vocab-size 32000"
LLAMA_70B_SHORT = f"""{LLAMA_8B} --num-layers 8 --hidden-size 8192 --num-attention-heads 64 --ffn-hidden-size 28672
    --padded-vocab-size 12800"""
GPT_7B = """--bf16 --num-layers 32 --hidden-size 4096 --num-attention-heads 32 --padded-vocab-size 50304
    --seq-length 2048 --max-position-embeddings 2048 --micro-batch-size 4"""
# DeepSpeed Domino's pretrain_gpt3_13b.sh as written, which has Megatron's default dropout.
DOMINO_GPT_13B = """--fp16 --num-layers 40 --hidden-size 5120 --num-attention-heads 64 --padded-vocab-size 50304
    --seq-length 1024 --max-position-embeddings 1024 --micro-batch-size 16 --hidden-dropout 0.1
    --attention-dropout 0.1"""
LLAMA_70B_STAGE = f"""{LLAMA_70B_SHORT} --num-layers 80 --padded-vocab-size 128256 --sequence-parallel {TP} 8
    --pipeline-model-parallel-size 4"""
# Large embeddings make the untrained router spread the tokens over the experts.
QWEN_MOE_SHORT = f"""{LLAMA} --num-layers 4 --hidden-size 2048 --num-attention-heads 32 --kv-channels 128
    --group-query-attention --num-query-groups 4 --qk-layernorm --ffn-hidden-size 6144 --num-experts 128
    --moe-router-topk 8 --moe-ffn-hidden-size 768 --moe-aux-loss-coeff 0.001 --embedding-init-method-std 10
    --padded-vocab-size 12800 --seq-length 4096 --micro-batch-size 2"""
# Each family's attention and block. The MLPs are dense, so that the layers run as graphs.
GEMMA_SHORT = f"""{LLAMA.replace("--swiglu", "--geglu")} --num-layers 6 --hidden-size 3840 --num-attention-heads 16
    --kv-channels 256 --group-query-attention --num-query-groups 8 --ffn-hidden-size 15360 --norm-placement both
    --qk-layernorm --apply-layernorm-1p --window-size 1023,0 --window-attn-skip-freq 6 --rotary-base 1000000
    --window-rotary-base 10000 --embedding-multiplier 62 --padded-vocab-size 32000 --seq-length 8192
    --micro-batch-size 1"""
GPT_OSS_SHORT = """--bf16 --normalization RMSNorm --num-layers 8 --hidden-size 2880 --num-attention-heads 64
    --kv-channels 64 --group-query-attention --num-query-groups 8 --softmax-type learnable --window-size 127,0
    --window-attn-skip-freq 2 --position-embedding-type yarn --rotary-scaling-factor 32 --quick-geglu
    --glu-linear-offset 1 --activation-func-clamp-value 7 --ffn-hidden-size 11520 --padded-vocab-size 32000
    --seq-length 4096 --max-position-embeddings 4096 --micro-batch-size 2"""
DEEPSEEK_SHORT = f"""{LLAMA} --num-layers 8 --hidden-size 7168 --num-attention-heads 128 --ffn-hidden-size 18432
    --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --qk-layernorm --mtp-num-layers 1
    --padded-vocab-size 32000 --seq-length 4096 --micro-batch-size 2"""
# Qwen3.5-9B, Nemotron-H-8B and LFM2-2.6B, with fewer layers and a smaller vocabulary.
DELTA_NET_SHORT = f"""{LLAMA} --num-layers 8 --hidden-size 4096 --ffn-hidden-size 12288 --num-attention-heads 16
    --kv-channels 256 --group-query-attention --num-query-groups 4 --qk-layernorm --attention-output-gate
    --rotary-percent 0.25 --experimental-attention-variant gdn --linear-attention-freq 4 --padded-vocab-size 32000
    --seq-length 8192 --micro-batch-size 1"""
MAMBA_SHORT = f"""{LLAMA.replace("--swiglu", "--squared-relu")} --hybrid-layer-pattern M-M-M-M*-M- --hidden-size 4096
    --ffn-hidden-size 21504 --num-attention-heads 32 --group-query-attention --num-query-groups 8
    --position-embedding-type none --padded-vocab-size 32000 --seq-length 8192 --micro-batch-size 1"""
SHORT_CONV_SHORT = f"""{LLAMA} --num-layers 8 --layer-mixers CC*CC*CC --hidden-size 2048 --ffn-hidden-size 10752
    --num-attention-heads 32 --group-query-attention --num-query-groups 8 --qk-layernorm --padded-vocab-size 32000
    --seq-length 8192 --micro-batch-size 1"""
SMALL_LATENTS = "--q-lora-rank 32 --kv-lora-rank 16 --qk-head-dim 16 --qk-pos-emb-head-dim 16 --v-head-dim 16"
QWEN_MOE_EP = f"{QWEN_MOE_SHORT} {TP} 1 --expert-model-parallel-size 8 --moe-router-force-load-balancing"
SHRUNK = f"""--hidden-size 64 --kv-channels 2 --ffn-hidden-size 32 --seq-length 8 --padded-vocab-size 128
    {SMALL_LATENTS} --linear-key-head-dim 2 --linear-value-head-dim 2 --mamba-head-dim 8 --mamba-state-dim 2"""
