"""How a job's passes are arranged: its slices, when they yield, and what is recomputed."""

from domino.slices import SplitDim
from megatron.config import Config
from megatron.config.layout import Layout
from megatron.spec.model import spec_of
from megatron.spec.program import Schedule

CLOSING_CHUNKS = 4
Split = tuple[SplitDim, int]


class Overlap:
    def __init__(self, config: Config, layout: Layout) -> None:
        self._config, self._layout, parallel = config, layout, config.parallel
        dispatch = self._dispatch = layout.size(layout.dispatch_axes)
        self.communicates = layout.tp * layout.cp * dispatch > 1
        # Some layouts have two collectives with little compute between them: a gather and a scatter around a norm,
        # two all-to-alls around attention, an all-reduce next to the experts' all-to-all, the two steps of an 8-bit
        # sum. Then each slice runs a turn behind the one before, and also pauses (yields with nothing in flight), so
        # that each overlaps a matmul.
        sharded = layout.tp > 1 and parallel.activation_sharding != "none"
        two_step_sums = layout.tp > 2 and config.compute.compression.activations
        self.staggered = (
            sharded or two_step_sums or layout.cp > 1 or (layout.tp > 1 and (dispatch > 1 or layout.folded))
        )
        # Ulysses alone pauses between layers: the MLP then hides the large all-to-all, and the QKV matmul the small.
        # With no collectives, that pause keeps the slices together, so that ZeRO 3 can free a layer's weights.
        self.pauses_between_units = layout.tp * dispatch == 1
        self.pauses_between_matmuls = self.staggered and not self.pauses_between_units
        self.chunks = parallel.weight_split_count if layout.tp > 1 else 1  # of a row-parallel matmul
        # On GPUs, slices can lose to no split, so an unset split is `auto`. A timing would not repeat exactly, though.
        self.timed_on_gpus = self.communicates and not (parallel.input_split_dim or config.compute.deterministic_mode)

    @property
    def split(self) -> Split:
        """Returns the split that the flags ask for, or else the default, which also stands until `auto` has chosen."""
        dim, rows = self._config.parallel.input_split_dim, self._config.run.micro_batch_size
        if dim is None or dim == "auto":
            dim = "none" if not self.communicates else "batch" if rows > 1 else "seq"
        most = {"batch": rows, "seq": self._config.model.seq_length}.get(dim, 1)
        count = min(self._config.parallel.input_split_count, most)
        return dim if count > 1 else "none", count

    def closing_chunks(self, layer: int) -> int:
        """The chunks of the last slice's last matmul in this layer.

        Nothing overlaps a stage's last collective, or the first one of backward: the other slices have finished. Cut
        into chunks, the matmul hides most of its own.
        """
        config, model, layout = self._config, self._config.model, self._layout
        stages = layout.stage_layers()
        closes = any(layer in layers[-1:] for layers in stages)
        last = spec_of(config).layers[layer].branches[-1].sublayer
        head_hides = layer in stages[-1] and model.vocab_size >= last.inner_width
        # FP8 would quantise the input again for each chunk, and selective recompute would run the activation for each.
        repeats_work = config.compute.fp8_format or config.parallel.recompute_granularity == "selective"
        chunks = CLOSING_CHUNKS if closes and not (head_hides or repeats_work) else 1
        if last.routes:
            return chunks if self._dispatch > 1 else 1
        return max(self.chunks, chunks if layout.tp > 1 and config.parallel.activation_sharding != "hidden" else 1)


def can_pair(config: Config, micro_batches: int) -> bool:
    """Returns whether the job has collectives to hide, and a second micro-batch to hide them under."""
    return micro_batches > 1 and Overlap(config, Layout.of(config, config.world_size)).communicates


def recompute_groups(config: Config, layers: range) -> list[range]:
    """The groups of a stage's layers that keep only their input."""
    flags, size = config.parallel, config.parallel.recompute_num_layers or 1
    if flags.recompute_granularity != "full":
        return []
    if flags.recompute_method == "block":
        return [range(layer, layer + 1) for layer in layers[:size]]
    return [layers[start : start + size] for start in range(0, len(layers), size)]


def one_forward_one_backward(config: Config, layout: Layout) -> Schedule:
    """Returns the job's schedule with no weight gradient postponed."""
    units = [len(layers) for layers in layout.stage_layers()]
    units[0] += 1  # the embedding
    units[-1] += 1 + (config.model.mtp_num_layers or 0)  # the head, and the depths of multi-token prediction
    return Schedule(tuple(units), layout.pp, layout.zero_stage, config.parallel.pair_micro_batches == "on")
