"""Tiny transformers models, and batches for them."""

import torch

# Neither the vocabulary, the MLP nor the key-value heads divide by two.
SIZES = {"vocab_size": 67, "hidden_size": 48, "intermediate_size": 41, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 3, "initializer_range": 0.1}
SIZES |= {"pad_token_id": 40, "bos_token_id": 1, "eos_token_id": 2}
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "gemma3_text": MIXED,  # windows, QK norms, and tied and scaled embeddings
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {"tie_word_embeddings": True},
    "smollm3": {"no_rope_layers": [1, 0]},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "olmo2": {},  # norms over all heads, so the plan gathers them
    "phi3": {},  # fused projections
    "phi": {},  # attention beside the MLP, and a bias in the head
    "starcoder2": {"sliding_window": 5},
    "cohere": {},
    "gpt_neox": {},
}
ROWS, LENGTH = 3, 15


def build(family="llama", **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    model = AutoModelForCausalLM.from_config(config).double()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases start at 0, where adding one twice would not show
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def tokens(number=0):
    return torch.randint(67, (ROWS, LENGTH), generator=torch.Generator().manual_seed(number))


def padded(number=0):
    """A row with left padding, one with right padding, and a full one. Padding may cover a whole slice."""
    ids, mask = tokens(number), torch.ones(ROWS, LENGTH, dtype=torch.long)
    mask[0, : 1 + 2 * number] = mask[1, LENGTH - 1 - 2 * number :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def packed(number=0):
    lengths = [(4, 11), (8, 7), (2, 10, 3)]
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    labels = tokens(number).masked_fill(positions == 0, -100)
    return {"input_ids": tokens(number), "position_ids": positions, "labels": labels, "use_cache": False}


def padded_loss(model, number=0):
    return model(**padded(number), **({"num_items_in_batch": 50} if number % 2 else {})).loss


def checkpointed(**changes):
    model = build("gemma3_text", **changes)
    model.gradient_checkpointing_enable()
    return model


EVEN = {"vocab_size": 68, "intermediate_size": 40, "num_key_value_heads": 2}


def with_lora(model, **options):
    """B starts at random values, since A has no gradient while B is zero."""
    from peft import LoraConfig, get_peft_model

    options = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "init_lora_weights": False} | options
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))
