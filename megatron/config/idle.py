"""Our own flags that a job gives nothing to act on, or that another flag cancels. Start-up lists those it was given."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from megatron.config.data import OWN_FLAGS
from megatron.config.flag import option
from megatron.config.job import Config
from megatron.config.layout import Layout
from megatron.config.offload import EXPERT_MODULES
from megatron.config.stages import ACCOUNTS, ENDS

Case = tuple[object, str, Sequence[str]]  # whether it applies, the reason, and the fields


def idle_fields(config: Config) -> dict[str, str]:
    """Each with its first reason."""
    found: dict[str, str] = {}
    for topic in (_model, _layout, _offload, _updates, _run, _data, _logs):
        for applies, why, names in topic(config):
            found |= {name: why for name in names if applies and name not in found}
    return found


def features(config: Config) -> dict[str, tuple[object, str]]:
    """What a flag of Megatron's may need: whether the job has it, and what start-up says if not."""
    moe, checkpoint, muon = config.moe, config.checkpoint, config.optimizer.method == "muon"
    return {
        "experts": (moe.num_experts, "no experts"),
        "capacity": (moe.num_experts and moe.moe_expert_capacity_factor, "no token is dropped"),
        "muon": (muon, "not Muon"),
        "muon with experts": (muon and moe.num_experts, "no Muon with experts"),
        "head norms": (config.model.qk_layernorm, "no --qk-layernorm"),
        "predictions": (config.model.mtp_num_layers, "no --mtp-num-layers"),
        "pipeline": (config.parallel.pipeline_model_parallel_size > 1, "no pipeline"),
        "stored expert buffers": (
            moe.num_experts and config.compute.cuda_graphs != "off" and not config.parallel.recomputes("moe"),
            "no experts store padded buffers",
        ),
        "cyclic": (config.data.dataloader_type == "cyclic", "no cyclic loader"),
        "sentencepiece": (config.tokenizer.tokenizer_type not in OWN_FLAGS, "no SentencePiece model"),
        "random weights": (not (checkpoint.finetune or checkpoint.pretrained_checkpoint), "the weights are loaded"),
        "checkpoint": (checkpoint.load or checkpoint.pretrained_checkpoint, "no --load"),
        "checkpoint's flags": (checkpoint.use_checkpoint_args, "no --use-checkpoint-args"),
        "rolling": (checkpoint.non_persistent_save_interval, "no --non-persistent-save-interval"),
    }


def _named(section: Any, *parts: str) -> list[str]:
    """The fields whose names hold one of `parts`, or all of them."""
    return [each.name for each in fields(section) if not parts or any(part in each.name for part in parts)]


def _model(config: Config) -> list[Case]:
    model, moe = config.model, config.moe
    loads = config.checkpoint.load or config.checkpoint.pretrained_checkpoint
    other_activation = model.gated or model.squared_relu or model.openai_gelu
    kind, scales_scores = model.rope_kind, model.yarn_scales_scores
    return [
        (not model.group_query_attention, "no --group-query-attention", ["num_query_groups"]),
        *model.idle(),
        (not (config.lora.lora_rank or loads), "no --lora-rank", ["lora_alpha", "lora_dropout", "lora_targets"]),
        (not loads, "no adapters are loaded", ["lora_base"]),
        (config.lora.lora_rank, "LoRA freezes the routers", ["moe_router_bias_update_rate"]),
        (not model.qk_layernorm, "no --qk-layernorm", ["qk_layernorm_scope"]),
        (model.window is None, "no --window-size", _named(model, "window_attn", "window_ro")),
        (kind is None, "no RoPE", _named(model, "rotary", "rope")),
        (not model.scales_rope, "RoPE is not stretched", ["no_window_rope_scaling"]),
        (kind != "yarn", "no YaRN", [*_named(model, "yarn_beta", "yarn_correction"), "mscale"]),
        (kind != "yarn" and not scales_scores, "no YaRN", ["mscale_all_dim"]),
        (kind != "longrope", "no LongRoPE", _named(model, "longrope")),
        (kind in (None, "rope"), "no YaRN or LongRoPE", _named(model, "yarn_original", "rope_attention")),
        (
            kind in (None, "rope") and not (scales_scores and model.mscale_all_dim),
            "no YaRN or LongRoPE",
            ["rotary_scaling_factor"],
        ),
        (
            model.rope_attention_factor,
            "--rope-attention-factor is given",
            ["mscale"] if scales_scores else ["mscale", "mscale_all_dim"],
        ),
        (not model.use_rope_scaling, "no --use-rope-scaling", ["rope_scaling_factor"]),
        (other_activation, "another flag sets the activation", ["no_bias_gelu_fusion"]),
        (model.gated or model.squared_relu, "it changes only GELU", ["use_te_activation_func"]),
        (not model.gated, "no gated MLP", ["glu_linear_offset", "activation_func_clamp_value"]),
        (not model.passed_over(vars(model)), "Megatron ignores none in this model", ["heed_rope_flags"]),
        ("padded_vocab_size" in config.given, "--padded-vocab-size is given", ["make_vocab_size_divisible_by"]),
        (moe.num_experts is None, "no experts", [*_named(moe), "no_moe_router_bias"]),
        (not moe.moe_shared_expert_intermediate_size, "no shared expert", ["moe_shared_expert_gate"]),
        (moe.moe_router_load_balancing_type == "none", "no balancing loss", ["moe_aux_loss_coeff"]),
        (
            moe.moe_router_load_balancing_type != "none" and not moe.moe_aux_loss_coeff,
            "--moe-aux-loss-coeff is 0",
            ["moe_router_load_balancing_type"],
        ),
        (not moe.moe_router_enable_expert_bias, "no --moe-router-enable-expert-bias", ["moe_router_bias_update_rate"]),
        (moe.moe_router_score_function != "softmax", "no softmax", ["moe_router_pre_softmax"]),
        (not moe.expert_groups, "no group is left out", _named(moe, "group")),
    ]


def _layout(config: Config) -> list[Case]:
    parallel, compute = config.parallel, config.compute
    sent = Layout.compressible(config)
    sharding = "sequence_parallel" if "sequence_parallel" in config.given else "activation_sharding"
    of_fsdp = "data_parallel_sharding_strategy", "megatron_fsdp_main_grads_dtype", "megatron_fsdp_grad_comm_dtype"
    weight_shards = "tensor_parallel_num_weight_shards", "expert_tensor_parallel_num_weight_shards"
    of_full_recompute = "recompute_method", "recompute_num_layers", "keep_attention_output"
    return [
        (parallel.tensor_model_parallel_size == 1, "TP is 1", [sharding]),
        (parallel.activation_sharding == "none", "no activation sharding", ["keep_gathered_activations"]),
        (parallel.pipeline_model_parallel_size == 1, "no pipeline", [*ENDS, *ACCOUNTS, "pipeline_schedule"]),
        *((getattr(parallel, end), f"{option(end)} is given", [name]) for end, name in zip(ENDS, ACCOUNTS)),
        (config.moe.num_experts is None, "no experts", ["expert_tensor_parallel_size"]),
        (parallel.zero_stage == 0, "no ZeRO", ["fsdp_size"]),
        (parallel.input_split_dim == "none", "no split", ["input_split_count"]),
        (parallel.pair_micro_batches == "off", "no pairs", ["ep_overlap_early_attn_memory_release"]),
        (compute.fp8_format is None, "no --fp8-format", ["fp8_param_gather"]),
        (parallel.recompute_granularity != "full", "no full recompute", of_full_recompute),
        (parallel.recompute_granularity != "selective", "no --recompute-granularity selective", ["recompute_modules"]),
        ("checkpoint_activations" not in config.given, "no --checkpoint-activations", ["checkpoint_num_layers"]),
        ("use_megatron_fsdp" not in config.given, "no --use-megatron-fsdp", of_fsdp),
        (compute.main_grads_dtype == "fp32", "gradients are kept and sent in --main-grads-dtype fp32", of_fsdp[1:]),
        (parallel.recompute_granularity != "full", "no full recompute", ["distribute_saved_activations"]),
        (parallel.activation_sharding == "none", "no activation sharding", ["distribute_saved_activations"]),
        (parallel.zero_stage < 3, "no weight is sharded beyond TP", weight_shards),
        (not sent.activations, "no rank sends activations", ["compress_activations"]),
        (not sent.gradients, "no data parallelism", ["compress_gradients"]),
        (not (compute.fp16 or compute.bf16), "no --bf16 or --fp16", ["fp32_residual_connection"]),
    ]


def _offload(config: Config) -> list[Case]:
    offload, parallel = config.offload, config.parallel
    by_name = ["offload_modules", "activation_offload_fraction", "delta_offload_bytes_across_pp_ranks"]
    only_experts = offload.modules <= {*EXPERT_MODULES, "fused_group_mlp"}
    return [
        (config.run.skip_train, "--skip-train", _named(offload)),
        (not offload.fine_grained_activation_offloading, "no --fine-grained-activation-offloading", by_name),
        (
            only_experts and not (config.moe.num_experts or parallel.recompute_granularity == "full"),
            "no experts",
            by_name,
        ),
        (parallel.pipeline_model_parallel_size == 1, "no pipeline", ["delta_offload_bytes_across_pp_ranks"]),
        (parallel.recompute_granularity != "full", "no full recompute", ["checkpoint_in_cpu"]),
        (not offload.moves_activations, "no activation is offloaded", ["min_offloaded_tensor_size"]),
    ]


def _updates(config: Config) -> list[Case]:
    optimizer, schedule = config.optimizer, config.schedule
    dynamic_scale = ("initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis")
    constant = schedule.lr_decay_style == "constant"
    warms_up = any(getattr(schedule, f"lr_warmup_{unit}") for unit in ("iters", "samples", "tokens", "fraction"))
    return [
        (not config.compute.fp16, "no --fp16", ["loss_scale"]),
        (not config.compute.fp16 or optimizer.loss_scale, "no dynamic loss scale", dynamic_scale),
        (optimizer.optimizer != "sgd", "not SGD", ["sgd_momentum"]),
        (optimizer.optimizer == "sgd", "not Adam", _named(optimizer, "adam_", "exp_avg")),
        (not config.compute.bf16, "no --bf16", _named(optimizer, "precision_aware", "main_params")),
        (not optimizer.optimizer_cpu_offload, "no --optimizer-cpu-offload", _named(optimizer, "fraction", "pin_cpu")),
        ("muon" not in optimizer.optimizer, "not Muon", _named(optimizer, "muon_")),
        (True, "one rank orthogonalises each whole matrix", ["muon_tp_mode"]),
        (schedule.lr_decay_style != "WSD", "not WSD", _named(schedule, "lr_wsd_")),
        (constant, "a constant rate", ["min_lr", "decoupled_min_lr"]),
        (
            constant and not schedule.lr_warmup_fraction,
            "a constant rate",
            ["lr_decay_iters", "lr_decay_samples", "lr_decay_tokens"],
        ),
        (schedule.decoupled_lr is None, "no --decoupled-lr", ["decoupled_min_lr"]),
        (not warms_up, "no warmup", ["lr_warmup_init"]),
        (schedule.start_weight_decay is not None, "--start-weight-decay is given", ["weight_decay"]),
    ]


def _run(config: Config) -> list[Case]:
    run, checkpoint = config.run, config.checkpoint
    saved_schedule = ("use_checkpoint_opt_param_scheduler", "override_opt_param_scheduler")
    resuming = (*saved_schedule, "no_load_optim", "allow_data_change", "continue_datasets", "extend_context")
    evaluation = (*_named(run, "eval_at", "eval_global", "eval_interval"), *_named(config.data, "valid", "test"))
    between_steps = ("eval_interval", "start_eval_at_iter", "iterations_to_skip", "exit_interval")
    saving, loading = _named(checkpoint, "save"), ["finetune", "allow_recipe_change"]
    return [
        (True, "dropout follows from the seed and the iteration", ["no_save_rng", "no_load_rng"]),
        (checkpoint.save is None, "without --save nothing is saved", saving),
        (not (checkpoint.load or checkpoint.pretrained_checkpoint), "no --load: the weights are random", loading),
        (checkpoint.load is None, "no --load", resuming),
        (checkpoint.finetune, "--finetune takes only the weights", resuming),
        (checkpoint.no_load_optim, "--no-load-optim takes the flags' schedule", saved_schedule),
        (not run.evaluates, "no evaluation", evaluation),
        (run.full_validation, "--full-validation", ["eval_iters"]),
        (run.eval_interval is None, "no --eval-interval", ["start_eval_at_iter"]),
        (run.skip_train, "--skip-train", [*between_steps, *saving, *resuming]),
        (run.compare_splits, "--compare-splits", [*between_steps, *saving]),
        (not run.manual_gc, "no --manual-gc", ["manual_gc_interval", "no_manual_gc_eval"]),
        (not run.exit_signal_handler, "no --exit-signal-handler", ["exit_signal"]),
    ]


def _data(config: Config) -> list[Case]:
    data, tokenizer = config.data, config.tokenizer
    return [
        (True, f"the tokenizer is {tokenizer.tokenizer_type}", tokenizer.unread),
        (not config.chat.sft, "no --sft", _named(config.chat)),
        (config.chat.sft, "--sft", ["eod_mask_loss", "train_on_pad_token", "mid_level_dataset_surplus"]),
        (config.chat.sft, "--sft shuffles each epoch", ["dataloader_type"]),
        (data.mock_data, "--mock-data", ["split", "data_cache_path", "mid_level_dataset_surplus"]),
        (config.model.position_embedding_type != "learned_absolute", "no learned positions", ["reset_position_ids"]),
    ]


def _logs(config: Config) -> list[Case]:
    logging = config.logging
    return [
        (not logging.profile, "no --profile", _named(logging, "profile_", "profiler")),
        (not logging.wandb_project, "no --wandb-project", _named(logging, "wandb_")),
        (not logging.tensorboard_dir, "no --tensorboard-dir", ["tensorboard_queue_size"]),
        (
            not (logging.tensorboard_dir or logging.wandb_project),
            "no dashboard",
            _named(logging, "_to_tensorboard", "tensorboard_log"),
        ),
    ]
