"""transformers' Trainer and TRL's SFTTrainer on a parallel model, against the same trainers in one process."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import domino
from tests.models.compare import assert_close, grid, shard_layers
from tests.models.tiny import SIZES, build, with_lora
from tests.ranks import run_ranks

slow = pytest.mark.slow
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}w4 {% generation %}{{ m.content }} w2 {% endgeneration %}"
    "{% else %}w3 {{ m.content }} w2 {% endif %}{% endfor %}{% if add_generation_prompt %}w4 {% endif %}"
)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(SIZES["vocab_size"])}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w40", chat_template=TEMPLATE)


def texts(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 7, (count,), generator=generator).tolist()
    return [torch.randint(5, 40, (length,), generator=generator).tolist() for length in lengths]


def make(folder, sft=False, lora=False, wrap=None, dim="batch", **options):
    """A trainer whose steps take eight examples, in two micro-batches. One rank alone gets the untouched one."""
    from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

    parallel, replicas = dist.get_world_size() > 1, max(1, dist.get_world_size() // 2)
    torch.manual_seed(0)
    model, extra = build(tie_word_embeddings=bool(lora)).float(), {}
    if parallel:
        domino.parallelize(model, grid()["tp"], dim)
    if lora == "by the trainer":
        from peft import LoraConfig

        extra["peft_config"] = LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    elif lora:
        model = with_lora(model)
    if parallel and wrap == "fsdp":
        shard_layers(model, grid())
    options = {
        "use_cpu": True,
        "bf16": False,
        "max_steps": 4,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,  # so that Adam does not blow up the rounding of a gradient that is zero
        "max_grad_norm": 0.5,
        "gradient_accumulation_steps": 2,
        "per_device_train_batch_size": 4 // replicas,
        "per_device_eval_batch_size": 2 if sft else 4 // replicas,  # TRL averages the means of its batches
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "eval_on_start": True,
        "save_steps": 2,
        "report_to": [],
        "disable_tqdm": True,
    } | options
    if sft:
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        said = [" ".join(f"w{index}" for index in ids) for ids in texts(160, 0)]
        turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(said)]
        data = Dataset.from_list([{"messages": turns[index : index + 2]} for index in range(0, len(turns), 2)])
        kind, args, evaluated = SFTTrainer, SFTConfig(str(folder), eval_packing=False, **options), data.select(range(8))
        extra["processing_class"] = tokenizer()
    else:
        data = [{"input_ids": ids, "labels": ids} for ids in texts(40, 0)]
        kind, args, evaluated = Trainer, TrainingArguments(str(folder), **options), data[:8]
        extra["data_collator"] = DataCollatorForSeq2Seq(tokenizer(), padding="max_length", max_length=7)
    kind = domino.parallel_trainer(kind) if parallel else kind
    return kind(model, args, train_dataset=data, eval_dataset=evaluated, **extra)


def train(folder, options, resume=None):
    trainer = make(folder, **options)
    trainer.train(resume and str(resume))
    trainer.save_model(str(folder / "final"))
    names = "loss", "grad_norm", "eval_loss", "mean_token_accuracy"
    if not options.get("packing"):  # there, TRL counts the padding of each micro-batch too
        names += ("num_tokens",)
    log = {f"{name} {row['step']}": row[name] for row in trainer.state.log_history for name in names if name in row}
    if options.get("sft"):
        return log, None
    logits, labels, _ = trainer.predict(trainer.eval_dataset[:5])  # the last batch is not full
    return log, logits[labels != -100]


def weights(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


def assert_same_run(found, wanted, ours, theirs):
    """TRL counts the tokens of a resumed run from zero."""
    names = [name for name in wanted[0] if not ("resumed" in ours.name and name.startswith("num_tokens"))]
    assert [found[0][name] for name in names] == pytest.approx([wanted[0][name] for name in names], rel=1e-4)
    assert {"loss 4", "grad_norm 4", "eval_loss 4"} <= found[0].keys()
    final, earlier = weights(theirs / "final"), weights(theirs / "checkpoint-2")
    assert weights(ours / "final").keys() == final.keys()
    for name, x in weights(ours / "final").items():
        assert_close(x - earlier[name], final[name] - earlier[name], name, 1e-2, floor=1e-4)


SFT = {"sft": True, "assistant_only_loss": True}
PACKED = {"packing": True, "max_length": 32}


@pytest.mark.parametrize(
    ("world", "options"),
    [
        (2, {}),
        pytest.param(4, {"dim": "seq", "load_best_model_at_end": True}, marks=slow),
        pytest.param(4, {"wrap": "fsdp", "gradient_checkpointing": True}, marks=slow),
        pytest.param(2, SFT | {"dim": "seq", "lora": "by the trainer"}, marks=slow),
        pytest.param(2, SFT | {"dim": "seq", "padding_free": True, "max_length": None}, marks=slow),
        pytest.param(2, SFT | PACKED | {"lora": True}, marks=slow),
        pytest.param(4, SFT | PACKED, marks=slow),
        pytest.param(4, SFT | PACKED | {"dim": "seq", "lora": True, "wrap": "fsdp"}, marks=slow),
        pytest.param(4, SFT | {"wrap": "fsdp"}, marks=slow),
    ],
)
def test_a_trainer_logs_saves_and_resumes_as_in_one_process(on_ranks, tmp_path, world, options):
    (wanted,) = on_ranks(train, tmp_path / "one", options, world=1)
    found, *_ = on_ranks(train, tmp_path / "cut", options, world=world)
    assert_same_run(found, wanted, tmp_path / "cut", tmp_path / "one")
    if wanted[1] is not None:
        assert_close(torch.tensor(found[1]), torch.tensor(wanted[1]), "predictions", 1e-3)
    for ranks in (world, 1):
        folder = tmp_path / f"resumed on {ranks}"
        found, *_ = on_ranks(train, folder, options, tmp_path / "cut" / "checkpoint-2", world=ranks)
        assert_same_run(found, wanted, folder, tmp_path / "one")


@slow
def test_a_trainer_adds_autocast(tmp_path):
    options = SFT | {"bf16": True, "lora": True, "dim": "seq", "max_steps": 2}
    wanted, found = (run_ranks(world, train, tmp_path / str(world), options)[0][0] for world in (1, 2))
    assert found["loss 2"] == pytest.approx(wanted["loss 2"], rel=2e-2)  # bf16 keeps 8 bits
    assert found["grad_norm 2"] == pytest.approx(wanted["grad_norm 2"], rel=5e-2)


def refuse(folder):
    from transformers import Trainer, TrainingArguments

    model = domino.parallelize(build(), dist.group.WORLD)
    calls = {
        r"domino.parallel_trainer\(Trainer\)\(model": lambda: Trainer(model, TrainingArguments(folder, use_cpu=True)),
        "pass the trainer's class": lambda: domino.parallel_trainer(model),
        "no name or model_init": lambda: domino.parallel_trainer(Trainer)("a/name"),
        "not a model that parallelize has cut": lambda: domino.parallel_trainer(Trainer)(build()),
        "with torch_compile": lambda: make(folder, torch_compile=True),
        "with save_on_each_node": lambda: make(folder, save_on_each_node=True),
        "dispatch_batches": lambda: make(folder, accelerator_config={"dispatch_batches": True}),
        "optim='adafactor'": lambda: make(folder, optim="adafactor").train(),
    }
    for words, call in calls.items():
        with pytest.raises(ValueError, match=words):
            call()


def test_an_unaided_trainer_and_options_that_would_be_wrong_are_refused(on_ranks, tmp_path):
    on_ranks(refuse, str(tmp_path))
