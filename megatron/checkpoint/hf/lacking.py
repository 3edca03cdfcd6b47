"""What the families that we cannot read have and we lack, for the message that refuses them."""

from fnmatch import fnmatchcase

from megatron.checkpoint.hf.family import Settings

# Shell patterns of model_type, for features that no key shows.
BY_FAMILY = {
    "gemma2": "capped logits",
    "gpt_neox gptj codegen phi cohere cohere2* falcon": "attention and MLP in parallel",
    "bloom mpt": "ALiBi positions",
    "opt": "a ReLU MLP and offset positions",
    "olmo": "norms without weights",
    "mamba falcon_mamba jamba zamba": "Mamba-1 layers",
    "xlstm": "mLSTM layers",
    "blt": "patches of bytes",
    "longcat_flash": "experts that compute nothing",
    "llama4*": "attention in chunks, router weights on the experts' inputs",
    "*bert *berta* electra": "attention that is not causal",
}
# Shell patterns of keys that are set, and of kinds of layer.
BY_KEY = {
    "is_encoder_decoder": "an encoder",
    "hidden_size_per_layer_input": "an embedding for each layer",
    "index_topk *sparse_attention": "sparse attention",
    "alibi": "ALiBi positions",
    "use_parallel_residual": "attention and MLP in parallel",
    "*_logit_softcapping": "capped logits",
}


def lacking(config: Settings) -> str:
    """Returns the features that this model is known to need, if any. It may need more."""
    both = config | (config.get("text_config") or {})
    keys = [*(key for key, value in both.items() if value), *map(str, both.get("layer_types") or ())]
    found = dict.fromkeys(_matching(BY_FAMILY, [str(config.get("model_type"))]) + _matching(BY_KEY, keys))
    return ", ".join(found)


def _matching(table: dict[str, str], names: list[str]) -> list[str]:
    return [table[each] for each in table if any(fnmatchcase(name, one) for name in names for one in each.split())]
