"""The rules that keep the source readable: what imports what, how large a folder is, and where private names stand."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from megatron.config.model.hybrid import KINDS

ROOT = Path(__file__).parents[1]
SOURCES = {
    path.relative_to(ROOT): ast.parse(path.read_text())
    for top in ("domino", "megatron")
    for path in (ROOT / top).rglob("*.py")
}
# Each may import those before it.
ORDER = """domino errors text atomic batch config spec planner parallel fused model optim data preprocess checkpoint
    conversations launch watch engine job reporting diagnostics trainer api tools __main__""".split()  # noqa: SIM905
PRIVATE_HOMES = {"domino/private.py", "domino/attention/tile_kernels.py", "domino/attention/flash_kernels.py"}


def package(parts):
    return "domino" if parts[0] == "domino" else parts[1].removesuffix(".py")


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_one_way():
    backwards = [
        f"{path} imports {'.'.join(name)}"
        for path, tree in SOURCES.items()
        for name in imports(tree)
        if name[0] in ("domino", "megatron") and ORDER.index(package(name)) > ORDER.index(package(path.parts))
    ]
    assert backwards == []


def test_planning_needs_no_pytorch():
    code = "import sys, megatron.trainer.main, megatron.trainer.dry_run; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_each_folder_is_small_and_says_its_job():
    sizes = Counter(path.parent for path in SOURCES if path.name != "__init__.py")
    assert {folder: count for folder, count in sizes.items() if count > 21} == {}
    assert [path for folder in sizes if (path := folder / "__init__.py") not in SOURCES] == []
    assert [path for path, tree in SOURCES.items() if not ast.get_docstring(tree)] == []


# What names each kind of sublayer in code: a word in an identifier, or one of its flags in a string.
KIND_NAMES = {
    "latent": ("(?<!moe_)latent|[qv]_lora_rank|(qk|v|emb)_head_dim", "multi.latent.attention|[qv].lora.rank"),
    "delta_net": ("delta_?net|linear_(num|key|value|conv|allow|attention)", "delta_net|linear.(num|key|value|conv)"),
    "mamba": ("mamba", "mamba[-_][a-z]"),
    "short_conv": ("short_?conv", "short_conv|short-conv"),
}
# Beside a kind's own files, these may name it: the table of kinds, the oracle and its cases, and the families.
KNOW_EVERY_KIND = (
    "megatron/config/model/hybrid.py",
    "megatron/tools/selfcheck/",
    "megatron/checkpoint/hf/families/",
    "megatron/checkpoint/hf/hybrid.py",
    "megatron/checkpoint/megatron_lm/attention.py",
    "megatron/checkpoint/versions.py",  # the flags that an earlier release knew
)


def names_kind(tree, kind):
    in_identifier, in_string = KIND_NAMES[kind]
    for node in ast.walk(tree):
        for field, value in ast.iter_fields(node):
            pattern = in_string if field == "value" else f"(?i){in_identifier}"
            if isinstance(value, str) and re.search(pattern, value):
                return True
    return False


@pytest.mark.parametrize("kind", KIND_NAMES)
def test_only_its_own_files_name_a_kind_of_sublayer(kind):
    naming = [path for path, tree in SOURCES.items() if path.parts[0] == "megatron" and names_kind(tree, kind)]
    assert Path(f"megatron/spec/{kind}.py") in naming
    assert [path for path in naming if path.stem != kind and not str(path).startswith(KNOW_EVERY_KIND)] == []


def test_every_optional_kind_is_checked():
    assert {*KINDS.values()} - {"attention", "mlp", "experts"} == {*KIND_NAMES}


def test_nothing_from_another_rank_is_unpickled():
    """PyTorch's collectives of objects unpickle. Megatron's checkpoints are pickles, which one module reads safely."""
    found = [
        f"{path}:{node.lineno}"
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and re.fullmatch(r"pickle\.loads?|(dist|torch\.distributed)\.\w+_object(_list)?", ast.unparse(node))
    ]
    assert found == []


def private_names(tree):
    def private(name):
        return name.startswith("_") and not name.endswith("__")

    found = [".".join(name) for name in imports(tree) if name[0] == "torch" and any(map(private, name))]
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Attribute)):
        of_torch = ast.unparse(node).split(".")[0] in ("torch", "dist", "F", "nn", "Tensor")
        if (of_torch and (private(node.attr) or node.attr == "aten")) or node.attr in (
            "_base",
            "_version",
            "_backward_cls",
        ):
            found.append(ast.unparse(node))
    return found


def test_private_pytorch_names_have_one_home():
    assert {str(path) for path, tree in SOURCES.items() if private_names(tree)} == PRIVATE_HOMES


@pytest.mark.parametrize(
    "line", ["torch._foreach_add_(a, b)", "from torch.utils._pytree import tree_map", "x._version"]
)
def test_a_private_name_would_be_seen(line):
    assert private_names(ast.parse(line))
