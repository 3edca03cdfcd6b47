"""Start-up's check of fla-core's scans, on a stand-in and on the library itself."""

import sys
from types import SimpleNamespace

import pytest

from megatron.fused import recurrent_reference as reference
from megatron.model import kernel_check, kernels
from megatron.model.recurrent.library import library_failure
from megatron.tools.selfcheck.compare import CPU, DOCUMENTS, Case

JOB = f"""--normalization RMSNorm --layer-mixers GM --linear-num-key-heads 1 --linear-num-value-heads 2
    --linear-key-head-dim 16 --linear-value-head-dim 32 --mamba-num-heads 2 --mamba-num-groups 1 --mamba-head-dim 32
    --mamba-state-dim 16 {DOCUMENTS}"""


def failure(monkeypatch):
    monkeypatch.setattr(kernel_check, "BRIEF_LENGTH", 65)  # two chunks
    config = Case(1, JOB, precision="--fp16").config
    return library_failure(kernels.references(config), config, CPU)


def with_a_wrong_gradient(q, k, v, decay, *others):
    return reference.delta_rule(q, k, v, 2 * decay - decay.detach(), *others)


def across_documents(*inputs):
    return reference.decay_scan(*inputs[:-1], None)


def refusing(*_):
    raise RuntimeError("this Triton gives wrong results")


@pytest.mark.parametrize(
    ("faults", "named"),
    [
        ({}, None),
        ({"delta_rule": with_a_wrong_gradient}, "the kernel for the delta rule is off"),
        ({"decay_scan": across_documents}, "the kernel for Mamba's scan is off"),
        ({"delta_rule": refusing}, "this Triton gives wrong results"),
    ],
)
def test_a_faulty_library_is_found(monkeypatch, faults, named):
    library = SimpleNamespace(**{"delta_rule": reference.delta_rule, "decay_scan": reference.decay_scan} | faults)
    monkeypatch.setitem(sys.modules, "megatron.fused.scan_library", library)
    found = failure(monkeypatch)
    assert named in found if named else found is None


class Counter(int):
    """A loop's counter, which is a tensor in compiled code."""

    def to(self, dtype):
        return self


@pytest.mark.slow
def test_the_library_agrees_under_the_interpreter(monkeypatch):
    """The interpreter cannot time kernels, and its loops take only numbers."""
    from triton.runtime import autotuner, interpreter

    tune, patch = autotuner.Autotuner.__init__, interpreter._patch_lang_tensor

    def first_choice(self, function, names, choices, *args, **options):
        tune(self, function, names, choices[:1], *args, **options)

    def with_numbers(tensor, *args):
        patch(tensor, *args)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    monkeypatch.setattr(autotuner.Autotuner, "__init__", first_choice)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", with_numbers)
    pytest.importorskip("fla.ops", reason="it needs fla-core")
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops") and hasattr(module, "tl"):
            monkeypatch.setattr(module, "range", lambda *bounds: map(Counter, range(*bounds)), raising=False)
    assert failure(monkeypatch) is None
