"""The GPT model, written once for every layout and split."""
