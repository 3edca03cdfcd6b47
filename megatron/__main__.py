"""`torchrun -m megatron`: pretrain_gpt.py, from an installed package."""

from megatron.trainer.main import command

if __name__ == "__main__":
    command()
