"""Sublayers that carry a state along the sequence. megatron/spec/recurrent.py describes their common form."""
