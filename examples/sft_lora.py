"""Tunes a published model with TRL's SFTTrainer and LoRA, under tensor parallelism inside FSDP, and saves the adapter.

torchrun --nproc-per-node 8 examples/sft_lora.py --data chats.jsonl --out adapter

Each line of the data is {"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}.
"""

import argparse
from collections.abc import Sequence

import torch
import torch.distributed as dist
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import domino


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="A JSON Lines file of conversations.")
    parser.add_argument("--out", required=True, help="The folder for checkpoints and the adapter.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tp", type=int, default=2, help="The ranks that share a layer. FSDP goes over the rest.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=1024, help="Conversations are packed into rows of this length.")
    parser.add_argument("--resume", help="A checkpoint in --out to go on from.")
    args, gpu = parser.parse_args(argv), torch.cuda.is_available()
    data = load_dataset("json", data_files=args.data, split="train")
    config = SFTConfig(  # it also starts torch.distributed
        args.out,
        use_cpu=not gpu,
        bf16=gpu,
        max_steps=args.steps,
        max_length=args.length,
        packing=True,
        per_device_train_batch_size=2,
        learning_rate=2e-4,
        logging_steps=1,
    )
    if not dist.is_initialized() or args.tp < 1 or dist.get_world_size() % args.tp:
        parser.error("start this with torchrun, on a multiple of --tp ranks")
    mesh = init_device_mesh(
        config.device.type, (dist.get_world_size() // args.tp, args.tp), mesh_dim_names=("dp", "tp")
    )

    with torch.device("meta"):  # no rank ever holds the whole model
        dtype = torch.bfloat16 if gpu else torch.float32
        base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=dtype)
    domino.parallelize(base, mesh["tp"])
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    if mesh["dp"].size() > 1:
        for module in (*base.get_decoder().layers, model):
            fully_shard(module, mesh=mesh["dp"])
    domino.load_pretrained(model, args.model)

    trainer = domino.parallel_trainer(SFTTrainer)(model, config, train_dataset=data)
    trainer.train(resume_from_checkpoint=args.resume)
    trainer.save_model()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
