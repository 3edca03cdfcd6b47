"""Finds at start-up a block or a loss whose result would depend on the layout.

The user's code runs on a few random tokens. Each stock sublayer is replaced by a stand-in that treats every token
alone, so the trial needs none of its weights. The user's own parameters get noise, or a gate that starts at zero
would hide what lies behind it. Everything that the trial changes in the blocks' modules is put back.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import domino
from domino import Group, Step
from domino.linear import Operand
from megatron.batch import Batch
from megatron.errors import UserError
from megatron.model.builder import ModelBuilder
from megatron.model.context import Context, Shared
from megatron.model.head import TokenLoss, checked_losses
from megatron.model.own.stock import StockParts
from megatron.model.recipe import run_own
from megatron.model.sublayer import SublayerModule

ROWS, LONGEST = 2, 32
SMALL = 0.02  # the size of the inputs and of the stand-ins' results, beside which a normed branch stands out
LOUD = 100  # how much larger the tokens are that must not reach the others
SEEDS = 24  # tries to catch a sublayer that is skipped at random

Outputs = dict[str, Tensor]  # by layer, [rows, length, columns]
State = dict[tuple[nn.Module, str], Any]  # buffers and plain numbers, by their module and their name in it


class Trial:
    def __init__(
        self, builder: ModelBuilder, blocks: Mapping[str, nn.Module], stock: StockParts, part: str = "block"
    ) -> None:
        self._builder, self._blocks, self._stock, self._part = builder, blocks, stock, part
        self._all, self._random = nn.ModuleList(blocks.values()), torch.Generator().manual_seed(0)
        self._shape = ROWS, min(builder.model.seq_length, LONGEST)
        self._calls: list[list[nn.Module]] = []  # the sublayers that each slice of the last run called
        self._sites: set[str] = set()  # where the last run drew random numbers
        self._changed: list[tuple[nn.Module, str]] = []  # the state that runs have changed
        recomputes = builder.config.parallel.recompute_granularity is not None
        self._runs_in_parts = builder.mesh.world.size > 1 or builder.overlap.split[0] != "none" or recomputes

    @classmethod
    def of_loss(cls, builder: ModelBuilder, loss: TokenLoss) -> "Trial":
        return cls(builder, {"the loss": _LossAsBlock(loss, builder.wide_dtype)}, StockParts(), "loss")

    def run(self) -> None:
        x = self._noise(*self._shape, self._builder.model.hidden_size).mul(SMALL).to(self._builder.stream_dtype)
        with self._disguised():
            self._check(x)
            self._all.eval()
            with torch.no_grad():
                self._check(x)

    def _check(self, x: Tensor) -> None:
        expected = self._outputs(x)
        calls, draws = self._calls[0], bool(self._sites)
        if name := self._differing(self._outputs(x), expected):
            if self._runs_in_parts:
                fix = "Keep no count of calls, and draw from the global generators of PyTorch, NumPy or Python."
                raise self._refusal(name, f"gives another result when it is run again on the same tokens. {fix}")
            return
        quiet = self._noise(*self._shape) > 0
        loud = torch.where(quiet.unsqueeze(2), x, self._noise(*x.shape).mul(SMALL * LOUD).to(x.dtype))
        if name := self._differing(self._outputs(loud), expected, quiet):
            fix = "Treat each token alone: only a block's `self.attention` may mix them."
            raise self._refusal(
                name, f"mixes tokens, of which a slice, a rank or a packed example has only some. {fix}"
            )
        if not self._runs_in_parts:
            return

        self._check_calls(calls)
        for seed in range(1, SEEDS if draws else 0):
            self._outputs(x, seed=seed)
            self._check_calls(calls)
        if self._changed and (name := self._differing(self._outputs(x, aged=True), expected)):
            state = ", ".join(sorted({key for _, key in self._changed}))
            fix = "Each slice and each rank would change it apart. Use a trained parameter, or a constant."
            raise self._refusal(name, f"depends on state that its forward changes ({state}). {fix}")
        if draws:  # other shapes get other random numbers
            return
        if name := self._differing(self._outputs(x, slices=3), expected):
            fix = "Use neither a token's index nor their number, and keep no tensor in an attribute between sublayers."
            raise self._refusal(name, f"gives another result when the tokens come in slices. {fix}")
        self._check_calls(calls)
        if self._part == "block" and self._builder.config.parallel.activation_sharding == "hidden":
            own = self._context(0, domino.split(*self._shape, "none")[0], columns=True).residual.own
            expected = {name: own(out.flatten(0, 1)).unflatten(0, self._shape) for name, out in expected.items()}
            if name := self._differing(self._outputs(x, columns=True), expected):
                fix = "Treat each entry alone, or use --activation-sharding sequence."
                raise self._refusal(name, f"gives another result when a rank has only some columns. {fix}")

    def _check_calls(self, expected: list[nn.Module]) -> None:
        if any(calls != expected for calls in self._calls):
            raise UserError(
                "Your block calls other sublayers from one run or slice to the next, so ranks would wait for each "
                "other in vain. Always call them all; to skip one, multiply its result by 0."
            )

    def _refusal(self, name: str, fault: str) -> UserError:
        if self._part == "loss":
            return UserError(f"Recipe's loss {fault}")
        return UserError(f"{type(self._blocks[name]).__name__}.forward, in {name}, {fault}")

    def _differing(self, found: Outputs, expected: Outputs, tokens: Tensor | None = None) -> str | None:
        """Returns the first layer whose results for these tokens differ by more than rounding explains."""
        half = self._builder.dtype.itemsize == 2
        limit = max(4 * torch.finfo(self._builder.dtype).eps, 2e-3)  # a GPU's convolutions round to TF32
        for name, out in expected.items():
            off = (found[name] - out).norm(dim=2) > limit * out.norm(dim=2)
            # In 16 bits, rounding may flip a choice that the user's code makes for some token.
            if (off if tokens is None else off[tokens]).float().mean() > (1 / 8 if half else 0):
                return name
        return None

    def _outputs(self, x: Tensor, seed: int = 0, slices: int = 1, aged: bool = False, columns: bool = False) -> Outputs:
        """Runs each block on `x`. With `aged`, the state that a forward changes is as after very many of them."""
        contexts = [self._context(seed, piece, columns) for piece in domino.split(*self._shape, "seq", slices)]
        self._calls = [[] for _ in contexts]
        self._sites.clear()

        def through(context: Context) -> Step[list[Tensor]]:
            outputs, own = [], context.residual.own(context.slice.of(x).flatten(0, 1))
            for name, block in self._blocks.items():
                out = yield from run_own(block, name, own.clone().requires_grad_(torch.is_grad_enabled()), context)
                outputs.append(out.detach().double().unflatten(0, context.slice.shape))
            return outputs

        mesh = self._builder.mesh
        with self._state_kept(aged), self._stock if mesh.tp.size * mesh.ep.size > 1 else nullcontext():
            try:
                results = domino.run([through(context) for context in contexts])
            except Exception as error:
                error.add_note(
                    f"This was start-up's trial of your {self._part}, on {len(x) * len(x[0])} random tokens."
                )
                raise
        return {name: torch.cat(pieces, 1) for name, pieces in zip(self._blocks, zip(*results))}

    def _context(self, seed: int, piece: domino.Slice, columns: bool) -> Context:
        """Returns a slice's context on a rank that has all its tokens and, unless `columns` are cut, all of each."""
        builder = copy(self._builder)
        builder.mesh, builder.random_sites = copy(builder.mesh), self._sites
        builder.mesh.cp = Group(None)
        builder.mesh.tp = builder.mesh.tp if columns else Group(None)
        rows, length = self._shape
        positions = torch.arange(length, device=builder.mesh.device).expand(rows, length)
        ids = (positions + 1) % builder.model.vocab_size  # a loss may take id 0 for padding
        return Context(builder, Shared(Batch(ids, ids, torch.ones_like(ids), positions), counters=(seed,)), piece)

    def _stand_in(self, sublayer: SublayerModule, x: Operand | Tensor, context: Context) -> Step[Tensor]:
        """Takes a stock sublayer's place. It still calls the norms in there, which may be the user's."""
        if not isinstance(x, Operand):
            x = yield from context.operand(x)
        self._calls[context.slice.index].append(sublayer)
        yield
        out = x.value()
        for name, shape in sublayer.norm_inputs.items():
            if (norm := getattr(sublayer, name)) is not None:
                lead = context.slice.shape if len(shape) > 1 else (-1,)
                normed = norm(_widened(out, torch.Size(shape).numel()).view(*lead, *shape))
                out = out + _widened(normed.reshape(len(out), -1), out.shape[1])
        return context.residual.own(out.tanh() * SMALL)

    @contextmanager
    def _disguised(self) -> Iterator[None]:
        """Puts the stand-ins in place, and noise on the parameters."""
        with ExitStack() as undo:
            for module in self._all.modules():
                undo.callback(setattr, module, "training", module.training)
                if isinstance(module, SublayerModule):
                    vars(module)["forward"] = partial(self._stand_in, module)
                    undo.callback(vars(module).pop, "forward")
            for parameter in self._all.parameters():
                if parameter.requires_grad and not self._stock.lacks_values(parameter):
                    undo.callback(setattr, parameter, "data", parameter.data)
                    noise = self._noise(*parameter.shape) / 2
                    noise = noise / parameter[0].numel() ** 0.5 if parameter.dim() > 1 else noise.abs()
                    parameter.data = parameter.data + noise.to(parameter.dtype)
            yield

    @contextmanager
    def _state_kept(self, aged: bool) -> Iterator[None]:
        """A run works on copies of the buffers, and the modules then get their attributes back."""
        attributes = [(module, dict(vars(module))) for module in self._all.modules()]
        before = self._state()
        for (module, key), value in before.items():
            value = value.detach().clone() if isinstance(value, Tensor) else value
            setattr(module, key, _aged(value) if aged and (module, key) in self._changed else value)
        try:
            yield
            if not aged:
                after = self._state()
                self._changed += [at for at in before if at not in self._changed and _differ(before[at], after.get(at))]
        finally:
            for module, saved in attributes:
                vars(module).clear()
                vars(module).update(saved)
            for (module, key), value in before.items():
                setattr(module, key, value)

    def _state(self) -> State:
        return {
            (module, key): value
            for module in self._all.modules()
            for key, value in (dict(module.named_buffers(recurse=False)) | vars(module)).items()
            if isinstance(value, Tensor | int | float) and not isinstance(value, nn.Parameter)
        }

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random, device="cpu").to(self._builder.mesh.device)


class _LossAsBlock(nn.Module):
    """Makes a loss's arguments from a block's input, so that one trial serves both."""

    def __init__(self, loss: TokenLoss, dtype: torch.dtype) -> None:
        super().__init__()
        self.loss, self._dtype = loss, dtype

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if not self.training:  # evaluation does not call the loss
            return x
        values, labels = x.to(self._dtype) / SMALL, context.tokens_of(context.shared.batch.labels)
        return checked_losses(self.loss(values[:, 0].abs(), values[:, -1], labels), labels).unsqueeze(1).expand_as(x)


def _widened(x: Tensor, width: int) -> Tensor:
    return x.repeat(1, -(-width // x.shape[1]))[:, :width].contiguous()


def _aged(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.logical_not() if value.dtype == torch.bool else value + 10_000
    return not value if isinstance(value, bool) else value + 10_000


def _differ(before: Any, after: Any) -> bool:
    if isinstance(before, Tensor) and isinstance(after, Tensor):
        return before.shape != after.shape or not before.eq(after).logical_or(before != before).all()
    return type(before) is not type(after) or before != after
