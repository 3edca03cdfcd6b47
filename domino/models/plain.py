"""A PyTorch model whose column and row linears the user names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from domino.group import Group
from domino.models.binding import StandIns
from domino.models.layers import Column, Cut, Row, require_plain
from domino.models.layout import Layout
from domino.models.lora import base_layer
from domino.models.sliced import Sliced
from domino.models.trees import map_tensors, mapped, tensors_in
from domino.slices import Slice, SplitDim, split


def named_cuts(model: nn.Module, group: Group, column: Sequence[str], row: Sequence[str], dim: SplitDim) -> list[Cut]:
    cuts: dict[str, Cut] = {}
    for name, module in model.named_modules():
        if isinstance(module, _MIX_ROWS):
            raise ValueError(f"{name} is a batch norm, whose statistics slices would change: use a layer or group norm")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise ValueError(f"{name} has sparse gradients, which are not summed over ranks: pass sparse=False")
        convolves = isinstance(module, nn.Conv1d) and module.kernel_size[0] > 1
        if dim == "seq" and (convolves or isinstance(module, nn.RNNBase | nn.MultiheadAttention)):
            raise ValueError(f"{name} is a {type(module).__name__}, which mixes positions: slice along 'batch'")
    for style, patterns in ((Column, column), (Row, row)):
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            found: dict[str, Any]
            found = {name: base_layer(each) for name, each in model.named_modules() if fnmatchcase(name, pattern)}
            if not found:
                raise ValueError(f"{pattern!r} matches no name in the model's named_modules()")
            for name, module in found.items():
                require_plain(name, module, style)
                if isinstance(model.get_submodule(name.rpartition(".")[0]), _READ_THEIR_WEIGHTS):
                    raise ValueError(f"{name} is in a module that reads its weight without calling it: leave it whole")
                if name in cuts and not isinstance(cuts[name], style):
                    raise ValueError(f"{name} is named as both a column and a row linear")
                features = module.weight.shape[style.dims["weight"]]
                if features % group.size:
                    raise ValueError(f"{name}'s {features} features cannot be cut evenly over {group.size} ranks")
                cuts[name] = style(name, module, group, group.size)
    return list(cuts.values())


_MIX_ROWS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_MODULES_OWN = frozenset(vars(nn.Module()))
_READ_THEIR_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


class Plain(Sliced):
    keeps_activations = True

    def __init__(self, model: nn.Module, layout: Layout, dim: SplitDim, count: int) -> None:
        super().__init__(model, layout, dim, count)
        self._verified_slices = 0  # a check of several slices covers one too, but not the reverse

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before, inputs = self._kept(), (args, kwargs)
        self.begin(inputs, {})
        pieces = self._split(inputs)
        if min(len(pieces), 2) > self._verified_slices:
            copy = partial(map_tensors, Tensor.clone, inputs)
            self.verify(
                lambda: self._whole(copy()),
                lambda: self._outputs(copy(), pieces),
                "between a column linear and its row linear it must treat each feature or head alone, so a fused "
                f"QKV or gate cannot be cut; it must not mix {'positions' if self.axis else 'rows'}; and it must "
                "draw no random numbers in eval mode",
                [cut for cut in self.layout.cuts if isinstance(cut, Row)],
            )
            self._verified_slices = len(pieces)
        outputs = self._outputs(inputs, pieces)
        self._audit(outputs)
        for name, (table, key, x) in self._kept().items():
            if name not in before or before[name][2] is not x:
                table[key] = _NoGradient.apply(x, name)
        return outputs

    def _split(self, inputs: Any) -> list[Slice]:
        if self.dim != "none" and not tensors_in(inputs):
            raise ValueError("the model's inputs cannot be sliced: pass tensors, alone or in tuples, lists or dicts")
        lengths = {x.shape[self.axis] for x in tensors_in(inputs) if x.ndim > self.axis} - {1}
        if len(lengths) > 1 and self.dim != "none":
            raise ValueError(
                f"slices along {self.dim!r} cut dim {self.axis} of every tensor that the model is called with, but "
                f"their lengths there are {sorted(lengths)}. Give a tensor that all slices share a length of 1 there"
            )
        length = max(lengths, default=1)
        return split(1, length, "seq", self.count) if self.axis else split(length, 1, self.dim, self.count)

    def _call(self, inputs: Any) -> Any:
        return self.__wrapped__(*inputs[0], **inputs[1])

    def _whole(self, given: Any) -> Any:
        with self.bound(given, gathered=set(self.layout.cuts)) as inputs:
            return self.run([partial(self._call, inputs)])[0]

    def _outputs(self, given: Any, pieces: list[Slice]) -> Any:
        def call(inputs: Any, piece: Slice) -> Any:
            return self._call(inputs if self.dim == "none" else map_tensors(lambda x: self.part(x, piece), inputs))

        def join(*parts: Any) -> Tensor | None:
            if parts[0] is None:
                return None
            if not isinstance(parts[0], Tensor):
                raise ValueError(
                    f"the model returned a {type(parts[0]).__name__}: return only tensors, in tuples, lists or dicts, "
                    "and no cache"
                )
            lengths = [(piece.shape[self.axis],) for piece in pieces]
            if self.dim != "none" and [x.shape[self.axis : self.axis + 1] for x in parts] != lengths:
                raise ValueError(
                    f"slices along {self.dim!r} cannot be joined into an output of shape {list(parts[0].shape)}: "
                    f"return a value for each {'position' if self.axis else 'row'}, and take the mean outside the model"
                )
            return self.replicated(self.concatenated(parts))

        with self.bound(given) as inputs:
            return mapped(join, *self.run([partial(call, inputs, piece) for piece in pieces]))

    def _kept(self) -> dict[str, tuple[Any, Any, Tensor]]:
        """The activations that modules hold as attributes, or in lists and dicts that are, such as a router's loss."""
        places: dict[str, tuple[Any, Any, Any]] = {}
        for prefix, module in self.model.named_modules():
            for key, value in vars(module).items():
                if key in _MODULES_OWN:
                    continue
                name = f"{prefix}.{key}".lstrip(".")
                places[name] = vars(module), key, value
                if isinstance(value, list | dict):
                    entries = value.items() if isinstance(value, dict) else enumerate(value)
                    places |= {f"{name}[{index!r}]": (value, index, x) for index, x in entries}
        return {name: at for name, at in places.items() if isinstance(at[2], Tensor) and at[2].grad_fn is not None}

    def _audit(self, outputs: Any) -> None:
        """Refuses a gradient that would reach an uncut parameter without being summed."""
        nodes: list[Any] = [x.grad_fn for x in tensors_in(outputs) if x.grad_fn is not None]
        seen = set(nodes)
        while nodes:
            node = nodes.pop()
            kind, leaf = type(node).__name__, getattr(node, "variable", None)
            if kind == "CheckpointFunctionBackward":
                raise ValueError("reentrant checkpointing hides gradients from parallelize: pass use_reentrant=False")
            if isinstance(leaf, nn.Parameter):
                names = {parameter: name for name, parameter in self.model.named_parameters()}
                name = names.get(leaf) or getattr(leaf, "former_name", "a parameter from outside")
                raise ValueError(f"the model must read {name} as an attribute of one of its modules, in each forward")
            if kind != f"{StandIns.__name__}Backward":
                earlier = {each for each, _ in node.next_functions if each is not None} - seen
                seen |= earlier
                nodes += earlier


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str) -> Tensor:
        ctx.attribute = name
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise ValueError(
            f"the loss reads {ctx.attribute}, which holds only one slice's value: have the model return it, with "
            "an entry for each row or position"
        )
