"""What stands in for the `forward` of a parallel model: it checks the call, binds parameters and runs the slices."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from domino.models import fsdp, hooks
from domino.models.agreement import agree, exchange
from domino.models.binding import Binding, Places, Setting
from domino.models.compare import InFloat32, error, input_errors, watched
from domino.models.layers import Cut
from domino.models.layout import Layout, Place
from domino.models.tasks import current, take_turns
from domino.models.trees import map_tensors, tensors_in
from domino.private import has_global_forward_hooks
from domino.slices import Slice, SplitDim

T = TypeVar("T")


class Sliced:
    keeps_activations = False  # whether the model's own code may hand an activation to the loss

    def __init__(self, model: nn.Module, layout: Layout, dim: SplitDim, count: int) -> None:
        self.model: Any = model
        self.layout, self.group, self.dim, self.count = layout, layout.group, dim, count
        self.__wrapped__ = model.forward  # under this name, `inspect.signature` finds it
        self.axis = int(dim == "seq")
        self.device = layout.device
        self._modules: list[nn.Module] = []
        self._structure: list[Any] | None = None
        self._places = Places(model, layout)
        self._last_uncut: list[Place] = []
        self._hooked = False
        self._check: InFloat32 | None = None
        self._seed = 0

    def install(self) -> None:
        self.model.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            torch.compiler.disable(_refuse_to_compile)()  # the tracer would swallow the error, and compile the parts
        if self.layout.binding is not None and current() is not None:  # a slice of the model around this one
            return self.__wrapped__(*args, **kwargs)
        return self.forward(args, kwargs)

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def begin(self, inputs: Any, wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Checks that the ranks agree on this call, and returns copies on the host of the `wanted` integer tensors."""
        if self._structure != self._structure_now():
            self._survey()
        self.device = self.layout.device
        if self.device.type == "meta":
            raise ValueError("the model is on the meta device: call domino.load_pretrained, or to_empty and then load")
        if self.layout.replicas is not None and self.layout.binding is not None:  # the last backward pass failed
            self.layout.replicas.give_back()
        call = inputs, self.model.training, torch.is_grad_enabled(), self.dim, self.count
        uncut: list[Any] = [module._parameters[key] for module, key in self._last_uncut]
        self._seed, copies = agree(call, uncut, wanted, self.layout.exact, self.device)
        return copies

    def _structure_now(self) -> list[Any]:
        """Returns something that changes when a module gains or loses a child, a parameter, a hook or FSDP."""
        return [
            (type(each), *each._modules.values(), *each._parameters, *each._forward_pre_hooks, *each._forward_hooks)
            for each in self._modules
        ]

    def _survey(self) -> None:
        layout = self.layout
        present = set(layout.model.modules())
        if gone := [cut.name for cut in layout.cuts if cut.module not in present]:
            raise ValueError(f"{gone[0]} was added or replaced after parallelize: change the model first")
        layout.adopt(self.model)
        self._places, self._hooked = Places(self.model, layout), False
        for name, module in list(self.model.named_modules())[1:]:
            fsdp.share_among_slices(module, layout)
            self._hooked |= hooks.guard(module, name)
        uncut = [place for places in self._places.of_unit.values() for place in places if place not in layout.cut_at]
        self._last_uncut = [(module, key) for module, key in uncut if getattr(module, key).requires_grad][-1:]
        self._modules = list(self.model.modules())
        self._structure = self._structure_now()

    @contextmanager
    def bound(self, inputs: T, gathered: Collection[Cut] = (), settings: Sequence[Setting] = ()) -> Iterator[T]:
        """Gives the model stand-ins for its parameters, and yields the inputs to use."""
        may_keep = self.keeps_activations or self._hooked or has_global_forward_hooks()
        gain = self.group.size if may_keep else 1
        with Binding(self.layout, self._places, gain, gathered, settings, self._check) as binding:
            trained = [x for x in tensors_in(inputs) if x.requires_grad]
            stand_ins = binding.bind(self._places.of_unit[None], trained)
            yield map_tensors(lambda x: stand_ins.get(x, x), inputs) if trained else inputs

    @property
    def binding(self) -> Binding:
        assert self.layout.binding is not None
        return self.layout.binding

    def run(self, works: Sequence[Callable[[], T]]) -> list[T]:
        binding = self.binding
        binding.slices = len(works)
        results = take_turns(works, self.group.link, self.device, self._seed)
        if skipped := [unit for unit, count in binding.left.items() if count % len(works)]:
            raise ValueError(
                f"only some slices called a {type(skipped[0]).__name__}: pass a module that all of them call to "
                "fully_shard in its place"
            )
        return results

    def replicated(self, x: Tensor, beside: Sequence[Tensor] = ()) -> Tensor:
        """Marks an output that every rank has computed in full."""
        return self.binding.output(x, self.group.size, beside)

    def concatenated(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0] if len(parts) == 1 else torch.cat(list(parts), self.axis)

    def part(self, x: Tensor, piece: Slice) -> Tensor:
        """Returns a slice's part of an input. A dim of length 1 is one that the model broadcasts."""
        span = piece.positions if self.axis else piece.rows
        return x if x.ndim <= self.axis or x.shape[self.axis] == 1 else x.narrow(self.axis, span.start, len(span))

    def verify(
        self, whole: Callable[[], Any], sliced: Callable[[], Any], advice: str, rows: Sequence[Cut] = ()
    ) -> None:
        """Compares the model as it was written with its slices. No plan shows what lies between the cut layers."""
        allowed = 1e-2 if self.device.type == "cuda" else 1e-4  # a GPU may round to TF32
        try:
            worst = self._error(whole, sliced, rows, InFloat32())
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as failure:
            if "DTensor" in str(failure):
                raise ValueError(
                    "the model must read each parameter as an attribute of its module, in each forward, and use a cut "
                    "layer's weight only by calling the layer"
                ) from failure
            if not torch.is_autocast_enabled(self.device.type) and self.layout.cuts[0].module.weight.itemsize >= 4:
                raise
            worst, allowed = self._error(whole, sliced, rows, None), 0.1  # it has a kernel for half precision alone
        if any(row[0] for row in exchange([int(worst > allowed)], self.group)):
            raise ValueError(
                f"cut over {self.group.size} ranks, in slices along {self.dim!r}, this {type(self.model).__name__} "
                f"computes something else (relative error {worst:.1g}): {advice}"
            )

    def _error(
        self, whole: Callable[[], Any], sliced: Callable[[], Any], rows: Sequence[Cut], mode: InFloat32 | None
    ) -> float:
        training = [module.training for module in self._modules]
        try:
            self._check = mode
            for module in self._modules:
                module.training = False
            with torch.inference_mode(False), torch.no_grad(), mode or nullcontext():
                wanted, wanted_inputs = watched(whole, rows)
                found, found_inputs = watched(sliced, rows)
        finally:
            self._check = None
            torch.clear_autocast_cache()  # a tensor that was cast for this check must not be used again
            for module, was_training in zip(self._modules, training):
                module.training = was_training
        return max([error(tensors_in(found), tensors_in(wanted)), *input_errors(found_inputs, wanted_inputs)])


def _refuse_to_compile() -> NoReturn:
    raise ValueError("torch.compile cannot follow slices that take turns: call the parallel model uncompiled")
