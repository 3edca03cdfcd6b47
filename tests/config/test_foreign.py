import ast
import csv
import json
import re
import shlex
from fnmatch import fnmatchcase

import pytest

from megatron.config import validate
from megatron.config.flag import flags_of
from megatron.config.foreign import foreign_flags, rules
from megatron.config.notices import notices
from megatron.config.parser import TRAINER_SECTIONS
from megatron.errors import UserError
from megatron.spec.model import spec_of
from tests.config.jobs import job, refusal

OURS = {
    name: each for section in TRAINER_SECTIONS for each in flags_of(section) for name in (each.option, *each.aliases)
}
OTHERS = {name: each for name, each in foreign_flags().items() if name not in OURS}


def used(each):
    """The flag, with a value that is not its default."""
    return each.option + ("" if each.values == "0" else " 77")


@pytest.fixture(scope="module")
def megatron_flags(reference):
    with (reference / "megatron-flags.tsv").open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def test_every_flag_of_megatron_is_known_with_its_arity(megatron_flags):
    assert {row["flag"]: row["values"] for row in megatron_flags}.items() <= {
        name: each.values for name, each in foreign_flags().items()
    }.items()
    for row in (row for row in megatron_flags if row["flag"] in OURS):
        assert (row["values"] == "0") == (OURS[row["flag"]].type is bool), row


def test_our_defaults_are_megatrons(megatron_flags):
    rows = [row for row in megatron_flags if row["flag"] in OURS and row["values"] != "0"]
    plain = {row["flag"]: ast.literal_eval(row["default"]) for row in rows if not row["default"].startswith("<")}
    assert len(plain) > 100
    differing = {name: OURS[name].default for name, value in plain.items() if value and OURS[name].default != value}
    # Graphs change no result, so they are on unless a script says none. SFTTokenizer brings Megatron's prompt format.
    assert differing == {"--cuda-graph-impl": None, "--sft-tokenizer-prompt-format": None}


def test_accepted_flags_are_all_named_on_one_line_and_change_no_field():
    accepted = [each for each in OTHERS.values() if each.rule.handling != "refused"]
    config = job(" ".join(map(used, accepted)))
    (line,) = notices(config)
    assert {each.option for each in accepted} <= {word.strip(",.:") for word in line.split()}
    assert config.replace(unused=job().unused) == job()


NEEDS = {  # flags with which Megatron reads a flag that has this need, and flags with which it does not
    "": ("", ""),
    "experts": ("--num-experts 4", "--num-experts 0"),
    "stored expert buffers": ("--num-experts 4", "--num-experts 4 --cuda-graphs off"),
    "capacity": ("--num-experts 4 --moe-expert-capacity-factor 1", "--num-experts 4"),
    "muon": ("--optimizer muon", ""),
    "muon with experts": ("--optimizer muon --num-experts 4", "--optimizer muon"),
    "head norms": ("--qk-layernorm", ""),
    "predictions": ("--mtp-num-layers 1 --position-embedding-type rope", ""),
    "pipeline": ("--pipeline-model-parallel-size 2", ""),
    "cyclic": ("--dataloader-type cyclic", ""),
    "sentencepiece": ("--tokenizer-type Llama2Tokenizer --tokenizer-model a", ""),
    "random weights": ("", "--pretrained-checkpoint a"),
    "checkpoint": ("--load a", ""),
    "checkpoint's flags": ("--load a --use-checkpoint-args", ""),
    "rolling": ("--save a --save-interval 2 --non-persistent-save-interval 1", ""),
}


def test_no_flag_for_safety_is_ignored():
    names = """check-for-spiky-loss check-for-large-grads adlr-autoresume inprocess-restart enable-ft-package
        replication no-save-tokenizer-assets gpu-sniff-test-interval result-rejected-tracker-filename"""
    assert all("is not supported" in refusal(used(OTHERS[f"--{name}"])) for name in names.split())
    assert notices(job("--verify-integrity --rerun-mode validate_results")) == ()
    assert "--rerun-mode must be" in refusal("--rerun-mode report_determinism_stats")


SAVES_MEMORY = (
    "offload|recompute|shard|chunk|stash|mem-eff|memory-(rel|lev)|dtype|fp8-param|fine-grained|activations|"
    "checkpointing|meta-device|cpu-init|fp16-lm|precision-aware"
)
NOT_IN_TRAINING = "inference|rl-|prefill|ckpt|profiler|mhc-|gdp-|cuda-graph|no-reshard|^--(save|log|logits)-"


def test_no_flag_that_saves_memory_in_megatron_is_ignored_unless_we_need_no_more():
    accepted = [each for each in OTHERS.values() if each.rule.handling != "refused"]
    saving = [e for e in accepted if re.search(SAVES_MEMORY, e.option) and not re.search(NOT_IN_TRAINING, e.option)]
    assert len(saving) > 15 and [each.option for each in saving if not each.rule.memory] == []


def test_a_stash_is_refused_only_where_experts_store_padded_buffers():
    flags = "--num-experts 4 --moe-expert-rank-capacity-factor 1.2 --cuda-graph-impl full_iteration"
    assert notices(job(flags))[0].startswith("Ignored") and "--recompute-modules moe" in refusal(
        f"{flags} --moe-paged-stash"
    )
    rerun = job(f"{flags} --moe-paged-stash --recompute-granularity selective --recompute-modules moe")
    assert "--moe-paged-stash (no experts store padded buffers)" in notices(rerun)[0]


@pytest.mark.parametrize("other", ["--input-split-dim none", "--input-split-count 2", "--pair-micro-batches on"])
def test_chunks_of_the_mlp_are_refused_beside_a_flag_that_would_undo_them(other):
    assert f"contradicts {other}; keep one" in refusal(f"--mlp-chunks-for-training 4 {other}")
    assert job(f"--mlp-chunks-for-training 1 {other}").flags == job(other).flags


FULL = "--tensor-model-parallel-size 2 --recompute-granularity full"


@pytest.mark.parametrize(
    ("model", "flag", "meaning"),
    [
        (FULL, "--distribute-saved-activations", "--sequence-parallel"),
        (FULL, "--partition-activations", "--sequence-parallel"),
        (f"{FULL} --activation-sharding hidden", "--distribute-checkpointed-activations", ""),
        (f"{FULL} --use-distributed-optimizer", "--tensor-parallel-num-weight-shards 4", "--zero-stage 3"),
        ("--num-experts 2", "--expert-tensor-parallel-num-weight-shards 2", "--zero-stage 3"),
        (
            "--num-experts 2 --expert-model-parallel-size 2",
            "--tensor-parallel-num-weight-shards 4",
            "--zero-stage 3 --attention-weight-sharding both",
        ),
        (
            "--bf16 --use-megatron-fsdp",
            "--megatron-fsdp-main-grads-dtype bf16 --megatron-fsdp-grad-comm-dtype bf16",
            "--main-grads-dtype bf16",
        ),
    ],
)
def test_megatrons_ways_to_save_memory_are_spellings_of_ours(model, flag, meaning):
    config = job(f"{model} {flag}", world=4)
    assert config.flags == job(f"{model} {meaning}", world=4).flags and notices(config) == ()
    assert notices(job(flag.replace("shards 4", "shards 1").replace("shards 2", "shards 1")))[0].startswith("Ignored")


def test_chunks_of_the_mlp_are_slices_of_the_sequence():
    config, meaning = job("--mlp-chunks-for-training 4"), "--input-split-dim seq --input-split-count 4"
    assert config.flags == job(f"{meaning} --pair-micro-batches off").flags and notices(config) == ()


def test_gradients_that_are_to_be_sent_in_fp32_are_not_rounded():
    config = job(
        "--bf16 --use-megatron-fsdp --megatron-fsdp-main-grads-dtype bf16 --megatron-fsdp-grad-comm-dtype fp32"
    )
    assert config.compute.main_grads_dtype == "fp32" and "--megatron-fsdp-main-grads-dtype" in notices(config)[0]


def test_deepspeeds_ways_to_save_memory_are_honoured(tmp_path):
    settings = {
        "activation_checkpointing": {"partition_activations": True, "cpu_checkpointing": True},
        "data_types": {"grad_accum_dtype": "bf16"},
        "zero_optimization": {"stage": 3, "offload_param": {"device": "none"}},
    }
    (path := tmp_path / "ds.json").write_text(json.dumps(settings))
    config = job(f"{FULL} --deepspeed_config {path}", world=4)
    meaning = "--sequence-parallel --checkpoint-in-cpu --main-grads-dtype bf16 --zero-stage 3"
    assert config.flags == job(f"{FULL} {meaning}", world=4).flags
    path.write_text(json.dumps({"activation_checkpointing": {"cpu_checkpointing": False}}))
    assert job(f"{FULL} --checkpoint-in-cpu --deepspeed_config {path}", world=4).offload.checkpoint_in_cpu


def test_only_a_flag_that_leaves_the_model_alone_is_to_be_dropped():
    advised = [rule.flags for rule in rules() if "drop it" in rule.why]
    assert advised == ["non-persistent-*-ckpt-dir", "error-injection-rate fault-injector-*", "*-save-tokenizer-assets"]
    assert "drop" not in refusal("--z-loss-strength 0.1")


@pytest.mark.parametrize(
    ("model", "flag"),
    [
        ("", "--enable-gpt-oss"),
        ("", "--export-force-local-attention"),
        ("", "--glu-linear-offset 1"),
        ("", "--activation-func-clamp-value 7"),
        ("", "--use-pytorch-profiler"),
        ("", "--decoupled-min-lr 0.1"),
        ("--swiglu --ffn-hidden-size 8", "--openai-gelu"),
        ("--num-experts 4", "--moe-shared-expert-gate"),
        ("--num-experts 4", "--moe-router-num-groups 2"),
        ("--optimizer muon", "--muon-tp-mode blockwise"),
        ("--position-embedding-type rope --multi-latent-attention --disable-bias-linear", "--add-qkv-bias"),
        ("--position-embedding-type rope --multi-latent-attention", "--no-rope-freq 2"),
    ],
)
def test_a_flag_that_megatron_ignores_in_this_job_is_listed_and_leaves_the_model(model, flag):
    plain, config = (job(f"{flags} --padded-vocab-size 128") for flags in (model, f"{model} {flag}"))
    assert flag.split()[0] in notices(config)[0] and notices(config)[0].startswith("Ignored")
    assert repr(spec_of(config)) == repr(spec_of(plain))


def test_defaults_that_follow_from_other_flags_are_megatrons():
    def router_bias(flags):
        return spec_of(job(f"--num-experts 4 --padded-vocab-size 128 {flags}")).weights.get("layers.0.moe.router.bias")

    assert router_bias("").std == 0.02 and router_bias("--disable-bias-linear --moe-router-bias")
    assert router_bias("--disable-bias-linear") is router_bias("--no-moe-router-bias") is None
    assert job("--disable-bias-linear --use-te-activation-func").model.activation == "gelu_tanh"


def test_refused_flags_are_named_with_the_alternative_and_pass_at_their_default():
    refused = [each for each in OTHERS.values() if each.rule.handling == "refused"]
    for each in refused:
        with_it, without_it = NEEDS[each.rule.needs]
        with pytest.raises(UserError) as caught:
            validate(job(f"{with_it} {used(each)}", world=2))
        assert str(caught.value) == f"{each.option} is not supported: {each.rule.why}."
        if each.rule.needs:
            assert f" {each.option} (" in notices(job(f"{without_it} {used(each)}"))[0]
    defaults = [f"{each.option} {shlex.quote(each.default)}" for each in refused if each.default != "-"]
    assert "--moe-token-drop-policy" in notices(job(" ".join(defaults)))[0]


def test_the_sizes_of_a_feature_that_is_off_are_accepted_and_named():
    flags = """--q-lora-rank 8 --kv-lora-rank 8 --qk-head-dim 3 --qk-pos-emb-head-dim 3 --v-head-dim 3 --rope-type rope
        --rotary-scaling-factor 40 --mscale 2 --mscale-all-dim 1 --yarn-beta-fast 1 --yarn-beta-slow 2
        --yarn-original-max-position-embeddings 8 --no-yarn-correction-range-round-to-int"""
    (line,) = notices(job(f"--position-embedding-type rope --softmax-type vanilla --glu-linear-offset 0 {flags}"))
    assert [word for word in flags.split() if word.startswith("--") and f"{word} (" not in line] == []


def test_every_pattern_decides_a_flag_and_every_alternative_exists():
    for rule in rules():
        decided = [name[2:] for name, each in OTHERS.items() if each.rule is rule]
        assert [p for p in rule.flags.split() if not any(fnmatchcase(name, p) for name in decided)] == []
        assert {word.strip(",;") for word in rule.why.split() if word.startswith("--")} <= OURS.keys()


def test_a_lower_storage_precision_is_honoured_or_refused_with_its_cost():
    moments, masters = notices(job("--bf16 --exp-avg-dtype fp16 --exp-avg-sq-dtype bf16 --main-params-dtype fp16"))
    assert "master weights are kept as 16-bit remainders" in masters
    assert "--exp-avg-dtype, --exp-avg-sq-dtype: Adam's state is rounded to bf16, which changes the result" in moments
    assert re.search("--exp-avg-dtype fp8 is not supported.*Use bf16.*1 more byte", refusal("--exp-avg-dtype fp8"))
    for flag in ("--main-params-dtype", "--megatron-fsdp-main-params-dtype"):
        assert job(f"--bf16 {flag} fp16").optimizer.keeps_remainders
        assert re.search(f"{flag} needs --bf16.*2 more bytes", refusal(f"--fp16 {flag} fp16"))
    assert "--use-precision-aware-optimizer (no --bf16)" in notices(job("--fp16 --use-precision-aware-optimizer"))[0]


def test_the_line_warns_that_document_masks_are_honoured():
    (line,) = notices(job("--reset-attention-mask --use-flash-attn"))
    assert "--use-flash-attn" in line
    assert "Megatron's fused kernels ignore it" in line


@pytest.mark.parametrize(
    "flags",
    ["--num-query-groups 2", "--rotary-base 5", "--moe-router-topk 3", "--loss-scale 8", "--sequence-parallel"],
)
def test_a_flag_with_nothing_to_act_on_is_listed(flags):
    assert f"{flags.split()[0]} (" in notices(job(flags))[0]


LATENT = "--position-embedding-type rope --multi-latent-attention"
YARN = "--position-embedding-type yarn --rotary-scaling-factor 4"


@pytest.mark.parametrize(
    ("model", "flag"),
    [
        (YARN, "--rotary-percent 0.5"),
        (LATENT, "--use-rope-scaling"),
        (f"{LATENT} --rotary-scaling-factor 4", "--yarn-beta-fast 8"),
    ],
)
def test_a_flag_of_rope_that_megatron_ignores_counts_only_on_request(model, flag):
    (line,) = notices(job(f"{model} {flag}"))
    assert line.startswith(f"Ignored, with no effect on the mathematics here: {flag.split()[0]} (as in Megatron")
    assert job(f"{model} {flag}").model == job(model).model != job(f"{model} {flag} --heed-rope-flags").model


def test_muons_flags_of_other_megatron_releases_are_known():
    assert job("--optimizer muon --muon-use-nesterov").optimizer.muon_nesterov
    speed = "--muon-ns-batch-size 4 --muon-no-concurrent-groups"
    (line,) = notices(job(f"--optimizer muon {speed} {LATENT} --muon-no-split-qkv"))
    assert "--muon-ns-batch-size, --muon-no-concurrent-groups, --muon-no-split-qkv (--multi-latent-attention)" in line
    for flag in ("--muon-split-qkv-per-head", "--muon-split-mla-qkv", "--moe-router-skip-muon"):
        assert refusal(f"--optimizer muon --num-experts 4 {flag}").startswith(f"{flag} is not supported: Muon takes")


def test_older_shorthands_leave_room_for_newer_layers():
    model = job(f"--llama-model --geglu --no-position-embedding {YARN}").model
    assert (model.activation, model.rope_kind, model.normalization) == ("geglu", "yarn", "RMSNorm")


def test_megatrons_list_of_balancing_losses_is_answered_with_the_choices():
    said = refusal("--num-experts 4 --moe-router-load-balancing-type aux_loss seq_aux_loss")
    assert "must be one of aux_loss, seq_aux_loss, none, not 'aux_loss seq_aux_loss'" in said


def test_a_plain_job_has_no_notice():
    assert notices(job()) == ()


def test_an_ignored_flag_does_not_swallow_stray_words():
    assert "--num-workers takes one value" in refusal("--num-workers 2 swiglu")
