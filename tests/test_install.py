"""The package as users get it: a wheel or a git URL, in a new environment, run from outside the checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest

from megatron import tools
from tests.config.corpus import VOCABULARY, Corpus, assert_trained
from tests.config.jobs import ROOT

TORCH = importlib.metadata.version("torch").split("+")[0]
NVIDIA_TORCH = "2.11.0a0+nv"
MODEL = (
    "--num-layers 2 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --num-query-groups 2 "
    "--max-position-embeddings 16"
)
RUN = "--seq-length 16 --micro-batch-size 2 --global-batch-size 4 --train-iters 2 --eval-iters 1 --split 90,5,5"
TP = "--tensor-model-parallel-size 2"


@dataclass
class Environment:
    folder: Path

    @classmethod
    def with_torch(cls, folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        environment = cls(folder)
        environment.pip(f"torch=={TORCH}")
        return environment

    def pip(self, *words):
        self.run("pip", "install", "--no-compile", *words)

    def run(self, *command, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        inherited["PATH"] = f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run(command, cwd=self.folder, env=inherited | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
        return done.stdout

    def main_job(self, corpus, folder):
        flags = [*f"{MODEL} {RUN} {TP} --lr 1e-3 --input-split-dim seq".split(), *corpus.tokenizer("Llama2Tokenizer")]
        flags += ["--data-path", corpus.data, "--metrics-file", folder / "metrics.jsonl"]
        self.run("torchrun", "--standalone", "--nproc-per-node", "2", "-m", "megatron", *flags)
        assert_trained(folder / "metrics.jsonl")
        source = self.run(
            "python", "-c", "import megatron.config, domino; print(megatron.config.__file__, domino.__file__)"
        )
        assert all(Path(file).is_relative_to(self.folder) for file in source.split())


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return Corpus.make(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that a build leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm tree"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def installed(repository, tmp_path_factory):
    environment = Environment.with_torch(tmp_path_factory.mktemp("wheel"))
    environment.run("pip", "wheel", "--no-deps", "--wheel-dir", "dist", repository)
    environment.pip(*environment.folder.glob("dist/*.whl"))
    yield environment
    shutil.rmtree(environment.folder)


def test_every_tool_is_a_command():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    names = {path.stem for path in (ROOT / "tools").glob("*.py")}
    assert scripts == {f"megatron-{name.replace('_', '-')}": f"megatron.tools:commands.{name}" for name in names}
    assert names == vars(tools.commands).keys()


@pytest.mark.slow
def test_a_wheel_trains_and_its_commands_run(installed, corpus, tmp_path):
    installed.main_job(corpus, tmp_path)
    for name in tools.NAMES:
        assert "--" in installed.run(f"megatron-{name.replace('_', '-')}", "--help")


@pytest.mark.slow
def test_a_git_url_leaves_nvidias_torch_alone_and_works_beside_megatron_core(repository, corpus, tmp_path):
    environment = Environment.with_torch(tmp_path / "environment")
    # pip knows a build by its recorded version alone, so this one stands in for that of NVIDIA's containers.
    (record,) = environment.folder.glob("lib/*/site-packages/torch-*.dist-info")
    metadata = (record / "METADATA").read_text()
    version = next(line for line in metadata.splitlines() if line.startswith("Version: "))
    (record / "METADATA").write_text(metadata.replace(version, f"Version: {NVIDIA_TORCH}", 1))
    record = record.rename(record.with_name(f"torch-{NVIDIA_TORCH}.dist-info"))

    environment.pip("megatron-core==0.16.1")
    environment.pip(f"git+{repository.as_uri()}")
    assert list(record.parent.glob("torch-*.dist-info")) == [record]
    environment.main_job(corpus, tmp_path)
    theirs = "from megatron.core.transformer import TransformerConfig as C; "
    theirs += "print(C(num_layers=2, hidden_size=32, num_attention_heads=4).kv_channels)"
    assert environment.run("python", "-c", f"import megatron.engine.step; {theirs}").split()[-1] == "8"
    shutil.rmtree(environment.folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "tokenizer"),
    [
        ("gpt3.sh 125m", "GPT2BPETokenizer"),
        (f"gpt3.sh 13b {TP}", "GPT2BPETokenizer"),
        ("llama3.sh 8b", "HuggingFaceTokenizer"),
        ("llama3.sh 70b --tensor-model-parallel-size 1 --pipeline-model-parallel-size 2", "HuggingFaceTokenizer"),
        ("small_gpus.sh --pipeline-model-parallel-size 1", "HuggingFaceTokenizer"),
        ("long_context.sh --context-parallel-size 2", "HuggingFaceTokenizer"),
        ("sharding_2d.sh --spmd-2d-sharding 2", "Llama2Tokenizer"),
        ("mixture_of_experts.sh --expert-model-parallel-size 2", "Llama2Tokenizer"),
        (
            "deepseek_muon.sh --expert-model-parallel-size 2 --moe-layer-freq [0,1] --moe-ffn-hidden-size 8 "
            "--lr-warmup-iters 1",
            "HuggingFaceTokenizer",
        ),
    ],
)
def test_an_example_trains_shrunk(installed, repository, corpus, tmp_path, command, tokenizer):
    script, *words = f"{command} {MODEL} {RUN}".split()
    words += [*corpus.tokenizer(tokenizer), "--data-path", corpus.data, "--metrics-file", tmp_path / "metrics.jsonl"]
    installed.run(repository / "examples" / script, *words, GPUS_PER_NODE="2")
    assert_trained(tmp_path / "metrics.jsonl")


@pytest.mark.slow
def test_data_is_prepared_and_a_hugging_face_model_is_continued_and_exported(installed, repository, corpus, tmp_path):
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    before = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, max_position_embeddings=16, **shape))
    model, out = tmp_path / "my model", tmp_path / "my run"
    before.save_pretrained(model)
    shutil.copy(corpus.folder / "hf/tokenizer.json", model)

    prepare = [repository / "examples/prepare_data.sbatch", "3", "--input", corpus.folder / "text"]
    prepare += ["--output-prefix", tmp_path / "corpus", *corpus.tokenizer("HuggingFaceTokenizer")]
    for task in ("0", "2"):
        installed.run(*prepare, SLURM_ARRAY_TASK_ID=task)
    installed.run(*prepare)
    data = tmp_path / "corpus_text_document"
    assert data.with_suffix(".bin").read_bytes() == Path(f"{corpus.data}.bin").read_bytes()

    words = [model, out, *RUN.split(), "--data-path", data, "--metrics-file", tmp_path / "metrics.jsonl"]
    installed.run(repository / "examples/continue_from_hf.sh", *words, GPUS_PER_NODE="2")
    assert_trained(tmp_path / "metrics.jsonl")
    after = AutoModelForCausalLM.from_pretrained(*out.glob("hf_*"))
    assert 0 < (after.lm_head.weight.float() - before.lm_head.weight).abs().max() < 1e-3
