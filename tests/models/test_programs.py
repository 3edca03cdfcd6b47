"""The examples on a real model, and the benchmark at a tiny size."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.models.compare import assert_close
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = [[504, 3575, 282, 4649, 314, 7042, 30]]


def finetune(flags):
    example = runpy.run_path(str(ROOT / "examples" / "finetune_transformers.py"))
    model = example["finetune"](example["arguments"](flags), torch.device("cpu"))
    with torch.no_grad():
        return model.eval()(torch.tensor(IDS)).logits


def test_the_example_tunes_a_real_model_that_transformers_loads(tmp_path, capfd):
    from transformers import AutoModelForCausalLM

    try:
        before = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(torch.tensor(IDS)).logits
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")
    (tmp_path / "text").write_text("Slices take turns.\n\nOne slice computes while the sum of another travels.")
    flags = f"--text {tmp_path}/text --out {tmp_path}/tuned --dim seq --steps 3 --rows 2"
    trained, _ = run_ranks(2, finetune, flags.split())
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", capfd.readouterr().out)]
    assert len(losses) == 3 and losses[-1] < losses[0]
    assert_close(trained, AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")(torch.tensor(IDS)).logits)
    assert (trained - before).abs().max() > 0.01


def test_the_example_checks_its_files_before_it_trains(tmp_path, capsys):
    arguments, text = (
        runpy.run_path(str(ROOT / "examples" / "finetune_transformers.py"))["arguments"],
        tmp_path / "text",
    )
    text.write_bytes("\ufeffOne café.\r\n \r\n\r\nTwo more.\r\n".encode())
    assert arguments(f"--text {text} --out {tmp_path}".split()).paragraphs == ["One café.", "Two more."]
    for flags, words in {f"--out {text}": "File exists", "--text absent": "No such", "--rows 0": "at least 1"}.items():
        with pytest.raises(SystemExit):
            arguments(f"--text {text} --out {tmp_path} {flags}".split())
        assert words in capsys.readouterr().err


def test_the_sft_example_tunes_an_adapter_that_peft_loads(tmp_path):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who waits?"}]
    messages.append({"role": "assistant", "content": "Nobody. Slices take turns."})
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': messages})}\n" * 8)
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 4"
    flags = f"--data {tmp_path}/chats.jsonl --out {tmp_path}/adapter --steps 2 --length 48"
    command = [sys.executable, *launch.split(), ROOT / "examples" / "sft_lora.py", *flags.split()]
    variables = {"PYTHONPATH": str(ROOT), "HF_DATASETS_CACHE": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    log = json.loads((tmp_path / "adapter/checkpoint-2/trainer_state.json").read_text())["log_history"]
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        with model.disable_adapter():
            assert model(ids, labels=ids).loss.item() == pytest.approx(log[0]["loss"], rel=1e-4)
        assert model(ids, labels=ids).loss.item() < log[1]["loss"] < log[0]["loss"]


def test_the_benchmark_times_contenders_that_compute_the_same_loss(tmp_path):
    flags = f"--link inf --rounds 2 --num-layers 1 --hidden-size 128 --seq-length 16 --json {tmp_path}/results"
    command = [sys.executable, ROOT / "benchmarks" / "own_model.py", *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "results").read_text())
    names = ["baseline", "tp_plan", "none", "batch", "seq", "tp_plan with LoRA", "batch with LoRA"]
    assert [list(each) for each in results["rounds"]] == [names] * 2
    assert results["losses"]["seq"] == pytest.approx(results["losses"]["tp_plan"], rel=1e-5)
    assert "Speed against tp_plan" in done.stdout
