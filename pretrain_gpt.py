"""Pretrains a GPT. `python pretrain_gpt.py --help` lists the flags."""

from megatron.trainer.main import command

if __name__ == "__main__":
    command()
