"""A transformers causal language model. Its own forward makes each slice's logits, and the loss is taken here.

A call with arguments that slices cannot share out, such as a cache or images, runs as one slice with whole logits.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from domino.group import Group
from domino.models.agreement import draw_seed, exchange, require_every_rank
from domino.models.binding import Setting
from domino.models.fsdp import is_unit
from domino.models.hf import batch, sequence
from domino.models.hf.batch import IGNORED, KNOWN, PER_TOKEN
from domino.models.hf.loss import cross_entropy, gather
from domino.models.hf.pretrained import fill_buffers
from domino.models.layout import Layout
from domino.models.sliced import Sliced
from domino.models.tasks import seeded, wait
from domino.models.trees import map_tensors
from domino.slices import Slice, SplitDim, split

REFUSED = ("output_attentions", "output_router_logits")  # a rank would return only its own heads


class Backbone(Sliced):
    """The model without its head. TRL calls it, and applies the head's weight itself."""

    def __init__(self, model: Any, layout: Layout, dim: SplitDim, count: int) -> None:
        super().__init__(model, layout, dim, count)
        self._names = list(inspect.signature(model.forward).parameters)
        self._config = model.config.get_text_config()
        self._vocabulary = len(model.get_input_embeddings().weight)
        self._head = [cut for cut in layout.cuts if cut.module is model.get_output_embeddings()]
        self._verified = False
        self._adaptive_rope = _adaptive_rope(model)
        if dim == "seq":
            layers = set(getattr(self._config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
            if reason := self._adaptive_rope or min(layers, default=None):
                raise ValueError(f'{type(model).__name__} has {reason}, which slices would change: use dim="batch"')

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = {name: value for name, value in (dict(zip(self._names, args)) | kwargs).items() if value is not None}
        for name in REFUSED:
            if given.get(name, getattr(self._config, name, None)):
                raise ValueError(f"a parallel model does not take {name}")
        if self.model is not self.layout.model and torch.is_grad_enabled():
            self._require_gathered_head()
        host = self.begin(given, batch.to_read(given))
        if not self._verified:
            self._verify()
        if "input_ids" in host:
            batch.require_ids("input_ids", host["input_ids"], self._vocabulary)
        if any(name not in KNOWN and value is not False for name, value in given.items()):
            return self._unsliced(given)
        output = self._sliced(given, host)
        return output if given.get("return_dict", self.model.config.return_dict) else output.to_tuple()

    def _require_gathered_head(self) -> None:
        """The caller will read the head's weight without calling the head, which would pass FSDP's hooks by."""
        whole: Any = self.layout.model
        if is_unit(head := whole.get_output_embeddings()) and head.weight.requires_grad:
            raise ValueError(
                "the head was given to fully_shard, which averages its gradient only if it is called, and TRL does not "
                "call it: leave the head to the fully_shard of the whole model"
            )

    def _attention(self, implementation: str) -> list[Setting]:
        """Returns the setting under which the text model uses this attention."""
        return [(vars(self._config), "_attn_implementation_internal", implementation)]

    def _verify(self) -> None:
        if self.layout.was_meta:
            fill_buffers(self.layout.model, self.device)
            self.layout.was_meta = False
        ids = torch.randint(self._vocabulary, (2, 16), generator=torch.Generator().manual_seed(0), device="cpu")
        host = {"input_ids": ids}
        if self.model.get_output_embeddings() is not None and self.model.loss_function is ForCausalLMLoss:
            host["labels"] = ids
        inputs = {name: x.to(self.device) for name, x in host.items()}
        own = self._attention("sdpa" if self._config._attn_implementation == "sdpa" else "eager")  # these run in fp32

        def results(output: Any) -> list[Any]:
            return [output.get(name) for name in ("loss", "logits", "last_hidden_state")]

        def whole() -> list[Any]:
            with self.bound(None, set(self.layout.cuts), own):
                return results(self.run([partial(self.__wrapped__, **inputs, use_cache=False, return_dict=True)])[0])

        advice = "its plan, its loss or a layer is not one that parallelize can follow"
        if self.dim == "seq":
            advice += '; try dim="batch"'
        try:
            self.verify(whole, lambda: results(self._sliced(inputs, host, own)), advice)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, AttributeError) as error:
            raise ValueError(f"{type(self.model).__name__} fails once it is cut ({error}): {advice}") from error
        self._verified = True

    def _unsliced(self, given: dict[str, Any]) -> Any:
        with self.bound(given, self._head) as inputs:
            (output,) = self.run([partial(self.__wrapped__, **inputs)])
            return map_tensors(self._leaving, output)

    def _leaving(self, x: Tensor) -> Tensor:
        """Marks an output. DDP also waits for the gradient of a head that the caller applies, so it is told of that."""
        replicas, whole = self.layout.replicas, self.layout.model
        if replicas is None or self.model is whole:
            return self.replicated(x)
        head = [each for module in whole.get_output_embeddings().modules() for each in module._parameters.values()]  # type: ignore[operator]
        return self.replicated(x, replicas.leaves_for(each for each in head if each is not None and each.requires_grad))

    def _sliced(self, given: dict[str, Any], host: dict[str, Tensor], settings: list[Setting] | None = None) -> Any:
        rows, length = batch.shape_of(given)
        pieces, targets = split(rows, length, self.dim, self.count), self._checked_targets(host)
        positions = host.get("position_ids", torch.arange(length, device="cpu")[None]).expand(rows, -1)
        if "cu_seq_lens_q" in given:
            batch.require_same_documents(host, rows)
        inputs, sequences = {name: given[name] for name in PER_TOKEN if name in given}, None
        if self.dim == "seq":
            counted = None if targets is None else targets != IGNORED
            eager, settings = self._config._attn_implementation == "eager", self._attention(sequence.IMPLEMENTATION)
            sequences = sequence.Sequences(positions, host.get("attention_mask"), counted, eager, self.device)
            # The slices' attention ignores it. With none, transformers would read the device to look for documents.
            inputs["attention_mask"] = torch.ones(rows, length, dtype=torch.bool, device=self.device)
            inputs.setdefault("position_ids", torch.arange(length, device=self.device)[None])
        elif self._adaptive_rope and "position_ids" in inputs and len(pieces) > 1:
            raise ValueError(f"{self._adaptive_rope} follows each slice's last position: pass no position_ids")

        def call(piece: Slice) -> Any:
            own = {name: self.part(x, piece) for name, x in inputs.items()}
            own |= {name: given[name] for name in ("output_hidden_states",) if name in given}
            if sequences is not None:
                sequence.running.set((sequences, piece))
            elif "cu_seq_lens_q" in given:
                own |= batch.documents_of(piece, positions, self.device)
            return self.__wrapped__(**own, use_cache=False, return_dict=True)

        try:
            with self.bound(inputs, settings=settings or ()) as inputs:
                return self._outputs(call, pieces, given)
        finally:
            if sequences is not None:
                sequences.detach()

    def _checked_targets(self, host: dict[str, Tensor]) -> Tensor | None:
        return None

    def _outputs(self, call: Callable[[Slice], Any], pieces: list[Slice], given: dict[str, Any]) -> Any:
        outputs = self.run([partial(call, piece) for piece in pieces])
        fields: dict[str, Any] = {"hidden_states": self._hidden_states([output.hidden_states for output in outputs])}
        fields["last_hidden_state"] = self._leaving(self.concatenated([each.last_hidden_state for each in outputs]))
        return BaseModelOutputWithPast(**fields)

    def _hidden_states(self, states: Any) -> tuple[Tensor | None, ...] | None:
        if states[0] is None:
            return None
        return tuple(None if each[0] is None else self.replicated(self.concatenated(each)) for each in zip(*states))


class CausalLM(Backbone):
    def __init__(self, model: Any, layout: Layout, dim: SplitDim, count: int) -> None:
        super().__init__(model, layout, dim, count)
        self._sizes = self._head[0].sizes if self._head else [len(model.get_output_embeddings().weight)]
        self._vocabulary_group = layout.exact if self._head else Group(None)

    def install(self) -> None:
        super().install()
        if self.model.base_model is not self.model:
            Backbone(self.model.base_model, self.layout, self.dim, self.count).install()
        generate = self.model.generate

        @wraps(generate)
        def generate_alike(*args: Any, **kwargs: Any) -> Any:
            require_every_rank(self.group, "generate")
            with seeded(self.layout.device, exchange([draw_seed()], self.group)[0][0]):  # so all pick the same tokens
                return generate(*args, **kwargs)

        self.model.generate = generate_alike

    def _checked_targets(self, host: dict[str, Tensor]) -> Tensor | None:
        targets = batch.targets(host)
        if targets is not None:
            if self.model.loss_function is not ForCausalLMLoss:
                raise ValueError("this model has its own loss_function: pass no labels, and apply it to the logits")
            batch.require_ids("labels", targets.masked_fill(targets == IGNORED, 0), sum(self._sizes))
        return targets

    def _outputs(self, call: Callable[[Slice], Any], pieces: list[Slice], given: dict[str, Any]) -> Any:
        targets, group = batch.targets(given), self._vocabulary_group
        labels = None if targets is None else targets.to(self.device, non_blocking=True)
        keep_logits = labels is None or not torch.is_grad_enabled()

        def with_head(piece: Slice) -> tuple[Any, ...]:
            output = call(piece)
            logits, states = output.logits, output.hidden_states
            whole = wait(gather(logits, group, self._sizes), self.device) if keep_logits else None
            losses = None if labels is None else cross_entropy(logits, piece.of(labels), group, self._sizes)
            del output, logits  # the largest activation, which the other slices' turns do not need
            return None if losses is None else wait(losses, self.device), whole, states

        losses, logits, states = zip(*self.run([partial(with_head, piece) for piece in pieces]))
        fields: dict[str, Any] = {}
        if labels is not None:
            counted = labels != IGNORED
            total, items = self.concatenated(losses).where(counted, 0).sum(), given.get("num_items_in_batch")
            items = items.to(total.device, non_blocking=True) if isinstance(items, Tensor) else items
            fields["loss"] = total / (counted.sum() if items is None else items)
        if keep_logits:
            fields["logits"] = self.concatenated(logits)
        # With a cut head, each rank takes the gradient of its own logits, and none is counted twice.
        fields = {name: self.binding.output(x, 1 if self._head else self.group.size) for name, x in fields.items()}
        return CausalLMOutputWithPast(**fields, hidden_states=self._hidden_states(states))  # type: ignore[arg-type]


def _adaptive_rope(model: nn.Module) -> str | None:
    """Names the model's RoPE if its frequencies depend on the largest position that it is given."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for kind in kinds.values() if isinstance(kinds, dict) else [kinds or ""]:
            if "dynamic" in kind or kind == "longrope":
                return f"{kind} RoPE"
    return None
