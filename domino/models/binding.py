"""Gives one call of a parallel model plain local tensors in place of its DTensor parameters.

Each stand-in is put into its module's `__dict__`, where it hides the parameter from the module's own code and from
nothing else. It is there during forward, and again during backward, when checkpointed layers are recomputed.

Inside the model, the gradient of anything that all ranks hold is a partial sum (see collectives.py). Two kinds of
autograd node keep that from the user. `_Output` gives each rank its share of an output's gradient. `StandIns` sums the
gradients of uncut parameters and inputs, and makes DTensors of the parameters' gradients.

A loss may also read an activation that a hook has kept, and then every rank brings that activation's whole gradient.
Where that can happen, all gradients inside are larger by a `gain`, the number of ranks, so that the whole gradient is
a rank's share. `StandIns` then divides by the gain, which costs a pass over the parameters' gradients.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from domino.models.compare import InFloat32
from domino.models.fsdp import is_unit
from domino.models.layers import Cut, Vocabulary
from domino.models.layout import Layout, Place
from domino.models.parts import local, recut
from domino.models.tasks import Task
from domino.private import after_backward, dtensor_like, entry, in_backward, local_tensor, only_accumulates

Setting = tuple[dict[str, Any], str, Any]  # an object's `__dict__`, a key, and the value that it has during the passes


class Places:
    """Says which parameters get their stand-ins together, and when."""

    RUN = 7  # a Llama layer's linears; each node costs the host time, and holds its gradients until all are there

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self.of_unit: dict[nn.Module | None, list[Place]] = defaultdict(list)  # once FSDP has gathered it, or at once
        self.of_cut: dict[Cut, list[Place]] = {}  # at the first use of any of a run of cut layers
        cuts = {cut.module: cut for cut in layout.cuts}
        units: dict[nn.Module, nn.Module | None] = {}
        runs: dict[nn.Module | None, list[Cut]] = defaultdict(list)
        for module in model.modules():
            unit = module if module is not model and is_unit(module) else units.get(module)
            units |= dict.fromkeys(module.children(), unit)
            cut = cuts.get(module)
            held = [(module, key) for key, parameter in module._parameters.items() if parameter is not None]
            self.of_unit[unit] += [place for place in held if cut is None or place not in cut.places]
            if cut is not None:
                run = runs[unit]
                if len(run) == self.RUN or (run and isinstance(run[-1], Vocabulary)):
                    run.clear()
                run.append(cut)
                together = [place for each in run for place in each.places]
                self.of_cut |= dict.fromkeys(run, together)


class Binding:
    def __init__(
        self,
        layout: Layout,
        places: Places,
        gain: int = 1,
        gathered: Collection[Cut] = (),
        settings: Sequence[Setting] = (),
        check: InFloat32 | None = None,
    ) -> None:
        """The `gathered` layers take and give what the uncut layer would."""
        self.layout, self.places, self.gain, self.gathered, self.check = layout, places, gain, gathered, check
        self.slices = 1
        self.entered: dict[nn.Module, list[Task]] = defaultdict(list)  # the slices that have come to each FSDP module
        self.left: Counter[nn.Module] = Counter()  # and how many have left it
        self._recorded = torch.is_grad_enabled()
        self._settings, self._old = settings, [(table, key, table[key]) for table, key, _ in settings]
        self._stand_ins: dict[Tensor, Tensor] = {}
        self._shown: list[Setting] = []
        self._shared: dict[tuple[Cut, torch.dtype | None], Tensor] | None = {}  # only during forward

    def __enter__(self) -> "Binding":
        # A checkpoint around the whole model calls it again during backward. Otherwise only a failed pass leaves one.
        self._outer = self.layout.binding if in_backward() else None
        self._show()
        return self

    def __exit__(self, *_: object) -> None:
        self._shared = None
        self.entered.clear()
        self.hide()
        if self._outer is not None:
            self._outer._show()

    def _show(self) -> None:
        if self.layout.binding is not None:
            self.layout.binding.hide()
        self.layout.binding = self
        for table, key, value in (*self._settings, *self._shown):
            table[key] = value

    def hide(self) -> None:
        if self.layout.binding is self:
            self.layout.binding = None
            for table, key, _ in self._shown:
                table.pop(key, None)
            for table, key, value in self._old:
                table[key] = value

    def begin_backward(self) -> None:
        if self.layout.binding is not self:
            self._show()
            after_backward(self.hide)

    def bind(self, places: Sequence[Place], inputs: Sequence[Tensor] = ()) -> dict[Tensor, Tensor]:
        """Makes stand-ins for these parameters and inputs, with one autograd node, and returns all that there are.

        Autograd runs the node when it is back at this point of the forward pass, and holds its gradients until then.
        """
        layout, stand_ins = self.layout, self._stand_ins
        found: list[tuple[nn.Module, str, Any, Cut | None]]
        found = [(module, key, module._parameters[key], layout.cut_at.get((module, key))) for module, key in places]
        trained: dict[Tensor, bool] = dict.fromkeys(inputs, True)  # and whether their gradients are summed
        uneven: dict[Tensor, tuple[int, Cut]] = {}
        for module, key, parameter, cut in found:
            if parameter not in stand_ins:
                if layout.mesh is not None and (type(parameter) is not DTensor or len(parameter.placements) > 1):
                    raise self._not_usable(module, key, parameter)
                if parameter.requires_grad and self._recorded:
                    trained[parameter] = cut is None
                else:
                    stand_ins[parameter] = local(parameter)
                if cut is not None and cut.needs_recut:
                    uneven[parameter] = cut.dims[key], cut
        recording = torch.is_grad_enabled()
        try:
            if recording != self._recorded:  # the first use may be under no_grad, and a later one not
                torch.set_grad_enabled(self._recorded)
            if trained:
                sources = list(trained) if layout.replicas is None else layout.replicas.leaves_for(trained)
                stand_ins.update(zip(trained, _stand_ins((layout, self.gain, list(trained.values())), *sources)))
            for parameter, (dim, cut) in uneven.items():
                with self.in_own_precision():
                    stand_ins[parameter] = recut(stand_ins[parameter], dim, cut.sizes, layout.exact)
        finally:
            if recording != self._recorded:
                torch.set_grad_enabled(recording)
        for module, key, parameter, _ in found:
            table = vars(module)
            table[key] = stand_in = stand_ins[parameter]
            self._shown.append((table, key, stand_in))
        return stand_ins

    def in_own_precision(self) -> AbstractContextManager[None]:
        """Surrounds work on the parameters themselves, which the first call's check must not widen."""
        return self.check.paused() if self.check else nullcontext()

    def _not_usable(self, module: nn.Module, key: str, parameter: Tensor) -> ValueError:
        names = {each: name for name, each in self.layout.model.named_modules()}
        name = f"{names[module]}.{key}".lstrip(".")
        if isinstance(parameter, DTensor):
            return ValueError(
                f"FSDP has not gathered {name}: call the outermost module that fully_shard was given. For another of "
                'its methods, first call register_fsdp_forward_method(model, "generate")'
            )
        return ValueError(f"{name} was added or replaced after parallelize: change the model first")

    def bind_cut(self, cut: Cut) -> None:
        if "weight" not in vars(cut.module):
            self.bind(self.places.of_cut[cut])

    def linear(self, cut: Cut, x: Tensor, biased: bool) -> Tensor:
        """Applies a cut linear's weight, and its bias if it is `biased`.

        The slices share the weight's transpose, and under autocast its cast, which PyTorch shares only for a leaf.
        """
        held = vars(cut.module)
        if "weight" not in held:
            self.bind(self.places.of_cut[cut])
        weight, shared = held["weight"], self._shared
        if shared is None or not (weight.requires_grad and torch.is_grad_enabled()):
            return F.linear(x, weight, held["bias"] if biased else None)
        kind = "cuda" if x.is_cuda else "cpu"
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        ready = shared.get((cut, dtype))
        if ready is None:
            ready = weight.to(dtype) if dtype is not None and weight.dtype == torch.float32 else weight
            ready = shared[cut, dtype] = ready if biased else ready.t()
        return F.linear(x, ready, held["bias"]) if biased else torch.matmul(x, ready)

    def output(self, x: Tensor, holders: int, beside: Sequence[Tensor] = ()) -> Tensor:
        """Marks an output of which `holders` ranks have computed the same thing from the same gradients' sums.

        Backward visits the leaves `beside` it too, with no gradient.
        """
        return _output(x, self, self.gain / holders, *beside) if x.requires_grad else x


def _refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise ValueError("a parallel model has no second derivatives: leave out create_graph=True")


class StandIns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: tuple[Layout, int, list[bool]], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.plan = *plan, [x if type(x) is DTensor else None for x in sources]
        ctx.set_materialize_grads(False)
        return tuple([(local_tensor(x) if type(x) is DTensor else x).detach() for x in sources])

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        layout, gain, summed, dtensors = ctx.plan
        if layout.replicas is not None:
            layout.replicas.begin_backward()
        grads = list(given)
        if partial := {index: grad for index, grad in enumerate(given) if summed[index] and grad is not None}:
            flat = layout.exact.all_reduce(torch.cat([grad.reshape(-1) for grad in partial.values()])).wait()
            for (index, grad), total in zip(partial.items(), flat.split([x.numel() for x in partial.values()])):
                grads[index] = total.view(grad.shape).to(grad.dtype)
        for index, own in enumerate(grads):
            if own is not None:
                own = own.contiguous() if gain == 1 else own.contiguous() / gain
                grads[index] = own if dtensors[index] is None else _hand_over(dtensors[index], own)
        return None, *grads


def _hand_over(parameter: Any, own: Tensor) -> Tensor | None:
    """Returns a part of a parameter's gradient as a DTensor for autograd, or adds it to `.grad` and returns None.

    Autograd would add it through DTensor's dispatch, which takes the host several times as long.
    """
    held = parameter.grad
    if not only_accumulates(parameter) or (held is not None and held.placements != parameter.placements):
        return dtensor_like(parameter, own)
    if held is None:
        parameter.grad = dtensor_like(parameter, own)
    else:
        local_tensor(held).add_(own)
    return None


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, binding: Binding, share: float, *beside: Tensor) -> Tensor:
        ctx.plan = binding, share, len(beside)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        binding, share, beside = ctx.plan
        binding.begin_backward()
        if binding.layout.replicas is not None:
            binding.layout.replicas.begin_backward()
        if isinstance(grad, DTensor):  # the loss has a term that was computed from parameters
            grad = grad.full_tensor()
        return grad if share == 1 else grad * share, None, None, *[None] * beside


_stand_ins, _output = entry(StandIns), entry(_Output)
