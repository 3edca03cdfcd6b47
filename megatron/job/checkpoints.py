"""A run's checkpoints, as the training loop sees them: find, claim, restore, then save when due."""

from __future__ import annotations

import copy
import uuid
from functools import partial
from pathlib import Path
from typing import Any, Literal

from megatron.checkpoint import Source, tokenizer_files
from megatron.checkpoint.adapters import checked_base
from megatron.checkpoint.compare import differences
from megatron.checkpoint.files import bytes_of, checksum
from megatron.checkpoint.folder import ROLLING, SaveFolder, beside, iteration_of, listed, name_of
from megatron.checkpoint.native import Description
from megatron.checkpoint.opening import naming_last_good
from megatron.checkpoint.saver import Saver
from megatron.checkpoint.source import Base, listing
from megatron.config import Config, validate
from megatron.config.optimizer import method_of
from megatron.conversations.chat import with_template
from megatron.data.tokenizers import Tokenizer
from megatron.engine.step import Engine
from megatron.errors import UserError
from megatron.job.branches import forks_of, new_fork
from megatron.job.longer_context import recounted
from megatron.job.origin import Origin, find_origin, megatron_order_changes, vocabulary_rows
from megatron.job.vocabulary import check_tokenizer, new_tokens, tokenizer_flags
from megatron.launch.startup import backend_timeout
from megatron.parallel.host_group import HostGroup
from megatron.parallel.shards import Shard
from megatron.spec.model import describe
from megatron.spec.timetable import Timetable
from megatron.watch.verdict import rank_list

State = dict[str, list[Shard]]


class Checkpoints:
    """A job's saving and resuming.

    `claim`, `restore`, `save`, `poll` and `finish` are collective. The rest needs no process group.
    """

    def __init__(self, origin: Origin, seen: list[Path]):
        """`seen` is what `--save` held before the origin was chosen."""
        self._seen = seen
        self._origin, self._flags = origin, origin.config.checkpoint
        self._resumed = origin.source if origin.resuming else None
        self.config, self.has_weights = origin.config, origin.source is not None
        self.notices = [*(origin.source.notices if origin.source else ()), *origin.notices]
        self.tokenizer_flags = tokenizer_flags(origin)
        self._new_tokens: range | None = None
        self.run_id = (self._resumed and self._resumed.run_id) or uuid.uuid4().hex  # `claim` makes it rank 0's
        self.data = self._resumed.data if self._resumed else None
        self.progress = copy.deepcopy(self._resumed.progress) if self._resumed else None
        self._restores_optimizer = origin.resuming and not (self._flags.no_load_optim or self.config.run.skip_train)
        if self._resumed and self._flags.extend_context:
            self.progress = copy.deepcopy(recounted(self._resumed, self.config.model.seq_length))
        if self.progress and self._flags.no_load_optim and not origin.restarted:
            self.progress["schedule_samples"] = 0
        self._peers: HostGroup | None = None
        self._saver: Saver | None = None
        self._tokenizer: dict[str, bytes] = {}
        self._lora_base: Base | None = None  # it has the frozen weights, so a save leaves them out
        self._latest: tuple[int, bool] | None = None  # the iteration of this run's newest checkpoint, and if it lasts

    @classmethod
    def find(cls, config: Config) -> Checkpoints:
        seen = listed(Path(config.checkpoint.save)) if config.checkpoint.save is not None else []
        return cls(find_origin(config), seen)

    def fit_vocabulary(self, tokenizer_size: int) -> Config:
        self.config = validate(self.config.replace(padded_vocab_size=vocabulary_rows(self._origin, tokenizer_size)))
        self._new_tokens, lines = new_tokens(self._origin, tokenizer_size, self.config.model.vocab_size)
        self.notices += lines
        return self.config

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.notices += check_tokenizer(self._origin, tokenizer)

    def schedule(self, wanted: dict[str, Any]) -> dict[str, Any]:
        """The schedule to train by, given the flags'. Lengths are in samples."""
        saved = (self.progress or {}).get("schedule")
        if not saved or not self._restores_optimizer:
            return wanted
        saved = {name: value for name, value in saved.items() if name in wanted}
        changes = "; ".join(differences(_in_effect(wanted | saved), _in_effect(wanted)))
        if self._flags.use_checkpoint_opt_param_scheduler:
            self.notices += [f"the checkpoint's schedule overrides the flags': {changes}"] if changes else []
            return wanted | saved
        if changes and not self._flags.override_opt_param_scheduler:
            raise UserError(
                f"The schedule differs from the checkpoint's, counted in samples: {changes}. Pass "
                "--override-opt-param-scheduler to use the flags', or --use-checkpoint-opt-param-scheduler to keep it."
            )
        self.notices += [f"the flags' schedule overrides the checkpoint's: {changes}"] if changes else []
        return wanted

    def claim(self) -> None:
        """Agrees on the checkpoint to start from, and becomes the writer of `--save`."""
        source, flags = self._origin.source, self._flags
        if flags.load is None and flags.pretrained_checkpoint is None and flags.save is None:
            return
        self._peers = peers = HostGroup(backend_timeout(self.config), root=0)
        seen = source and (source.run_id, (source.progress or {}).get("iteration"))
        self.run_id, start_id, goes_back = peers.together(lambda: seen, self._agree)
        if self.progress and goes_back:
            self.progress["branch"] = f"from-{self.progress['iteration']}-{start_id[:6]}"
        if flags.save is not None and self.config.run.saves:
            iteration = self.progress["iteration"] if self.progress else 0
            resumed = self._resumed.path if self._resumed else None
            folder = SaveFolder(flags.save, self.run_id, resumed, iteration, start_id, self._seen)
            self._saver = Saver(folder, peers, flags.async_save, flags.save_retain_interval)
            self.notices += peers.together(folder.writer.visible, _unshared_warning)
            peers.together(lambda: None, lambda _: self._collect_tokenizer())
            if self._resumed and folder.holds(self._resumed.path):
                self._latest = (iteration, self._resumed.path.resolve().parent.name != ROLLING)
                if iteration_of(last := listed(folder.root)[-1]) > iteration:
                    self.notices.append(f"warning: going back from {last.name}; the next save moves it to superseded/")
            elif self._resumed and self.progress:
                self.progress["forks"] = [*forks_of(self._resumed), new_fork(flags, self._resumed, start_id)]

    def restore(self, engine: Engine) -> dict[str, Any] | None:
        """Loads what there is to load. Returns the progress last saved, if the run resumes."""
        if (source := self._origin.source) is not None:
            assert self._peers is not None, "`claim` comes first"
            load, account = partial(self._load, source, engine), partial(self._account, source)
            self.notices += self._peers.together(load, account, _union)
            self._peers.together(lambda: (_sample_of(source), self._new_tokens), _check_same_checkpoint)
            if source.base is not None:  # one rank reads it for the checksum
                self._lora_base = self._peers.together(lambda: None, lambda _: checked_base(source))
            engine.weights_changed()
        return self.progress

    def _collect_tokenizer(self) -> None:
        settings, warnings = tokenizer_files.model_settings(self._origin.source, self.tokenizer_flags)
        self._tokenizer = with_template(tokenizer_files.collect(self.tokenizer_flags) | settings, self.config.chat)
        self.notices += [f"warning: {warning}" for warning in warnings]

    def _agree(self, seen: list[object]) -> tuple[str, str, bool]:
        """The ids of the run and of this start, and whether the run goes back to iterations that it has been at."""
        _check_same_checkpoint(seen)
        others = beside(self._resumed.path) if self._resumed else []
        later = self.progress and any(iteration_of(path) > self.progress["iteration"] for path in others)
        return self.run_id, uuid.uuid4().hex, bool(later) or self._flags.ckpt_step is not None

    def _load(self, source: Source, engine: Engine) -> set[str]:
        """Returns the names of the weights that this rank holds."""
        with_optimizer = self._restores_optimizer
        state = engine.state(untrained=True)
        held = {shard.name for shard in state["weight"]}
        with naming_last_good(source.path):
            if with_optimizer and (self._other_optimizer(source) or not state.keys() <= source.tensors.keys()):
                raise UserError(self._no_optimizer_state(source))
            if self._resumed and source.data is None and not self.config.run.skip_train:
                self._check_order(source, engine)
            wanted = state if with_optimizer else {"weight": state["weight"]}
            if own := held - engine.builder.spec.weights.keys():
                wanted = _without_new(wanted, own, source, engine)
            source.load(wanted, exact=with_optimizer, new_tokens=self._new_tokens)
        if with_optimizer:
            engine.load_counters(source.counters)
        if self.config.run.skip_train:
            self.notices.append(f"evaluating {source.path} at --seq-length {self.config.model.seq_length}")
        elif self.progress:
            new = "optimizer" if self._origin.restarted else "optimizer and schedule clock"
            how = "" if with_optimizer else f", with a new {new}"
            self.notices.append(f"resumed from {source.path} at iteration {self.progress['iteration']}{how}")
            if self._flags.extend_context and source.model.seq_length != self.config.model.seq_length:
                self.notices.append(
                    f"--extend-context: the tokens so far count as {self.progress['consumed_train_samples']:,} samples "
                    f"of --seq-length {self.config.model.seq_length}, and the schedule's clock likewise"
                )
        else:
            self.notices.append(f"loaded the weights of {source.path}; starting at iteration 0")
        return held

    def _account(self, source: Source, held: set[str]) -> list[str]:
        """Asks the ranks and not the flags, since a user's own block has weights that no flag tells of."""
        own_block, stored = source.own_block or self.config.own_block, source.tensors["weight"].keys()
        unused = stored - held
        if unused and not (own_block and (self._resumed is None or self._flags.allow_recipe_change)):
            fix = "Restore the block, or pass --allow-recipe-change" if own_block else "Check the model's flags"
            raise UserError(f"{source.path} holds {min(unused)}, for which this model has no place. {fix}.")
        lines = {"not in the checkpoint, so at their initial values": held - stored, "left behind": unused}
        return [f"{words}: {listing(names)}" for words, names in lines.items() if names]

    def _other_optimizer(self, source: Source) -> bool:
        """The state's names cannot tell: Muon's are Adam's and SGD's together."""
        method = self.config.optimizer.method
        return method_of(source.flags.get("optimizer", method)) != method

    def _no_optimizer_state(self, source: Source) -> str:
        restart = "pass --no-load-optim to go on with a new optimizer and schedule clock"
        saved, wanted = source.flags.get("optimizer"), self.config.optimizer.optimizer
        if self._other_optimizer(source):
            return f"{source.path} was trained with --optimizer {saved}, not {wanted}. Restore the flag, or {restart}."
        if source.flags.get("no_save_optim"):
            return f"{source.path} was saved with --no-save-optim. Load another checkpoint, or {restart}."
        return (
            f"{source.path} does not store the optimizer's state by name. Save it again from Megatron with "
            f"--ckpt-format torch_dist --dist-ckpt-optim-fully-reshardable, or {restart}."
        )

    def _check_order(self, source: Source, engine: Engine) -> None:
        """Checks the sample order of a checkpoint from Megatron. Ours carry a record that the data loader checks."""
        timetable = Timetable(self.config.run, self.config.model.seq_length, engine.mesh.dp.size)
        changes = "; ".join(megatron_order_changes(source, self.config, timetable.train_samples))
        if changes and not self._flags.allow_data_change:
            raise UserError(
                f"Resuming from {source.path} would change the sample order: {changes}. Restore the flags, or pass "
                "--allow-data-change to go on at the same sample count in the new order, which may repeat or skip data."
            )
        self.notices += [f"warning: the sample order has changed: {changes}"] if changes else []

    def due(self, iteration: int) -> Literal["lasting", "rolling"] | None:
        lasting, rolling = self._flags.save_interval, self._flags.non_persistent_save_interval
        if self._flags.save is None:
            return None
        if lasting and iteration % lasting == 0:
            return "lasting"
        return "rolling" if rolling and iteration % rolling == 0 else None

    def save(self, engine: Engine, progress: dict[str, Any], data: dict[str, Any], lasting: bool = True) -> None:
        """Does nothing without `--save`, and writes no iteration twice."""
        if self._saver is None:
            return
        iteration = progress["iteration"]
        if self._latest == (iteration, False) and lasting:
            self._saver.keep(self._saver.folder.root / ROLLING / name_of(iteration), iteration)
        elif self._latest is None or self._latest[0] != iteration:
            recipe = {"own_block": self.config.own_block, "own_loss": self.config.own_loss}
            description = Description(
                run_id=self.run_id,
                flags=self.config.flags | self._origin.spent | recipe,
                progress=copy.deepcopy(progress),  # a background save reads these while training goes on
                counters=copy.deepcopy(engine.counters()),
                data=copy.deepcopy(data),
                tokenizer=self._tokenizer,
                base=self._lora_base,
            )
            state = engine.state(untrained=True)
            state = {"weight": state["weight"]} if self._flags.no_save_optim else state
            if self._lora_base is not None:
                frozen = describe(self.config.model, self.config.moe).weights
                state["weight"] = [shard for shard in state["weight"] if shard.name not in frozen]
            self._saver.save(state, description, iteration, lasting)
        else:
            return
        self._latest = (iteration, lasting)

    @property
    def writes(self) -> bool:
        return self._saver is not None

    @property
    def save_seconds(self) -> float:
        """The longest save so far, from its start until it was durable."""
        return self._saver.longest_s if self._saver else 0.0

    def poll(self, finite: bool) -> None:
        if self._saver:
            self._saver.poll(finite)

    def finish(self) -> None:
        if self._saver:
            self._saver.wait()

    def close(self) -> None:
        """Lets a save in flight end, even on the way out of a failure, then frees the groups."""
        for holder in (self._saver, self._peers):
            if holder is not None:
                holder.close()
        self._saver = self._peers = None


def _in_effect(schedule: dict[str, Any]) -> dict[tuple[str, ...], Any]:
    """Returns the settings of a `RateSchedule` that its styles read."""
    idle = set()
    if schedule["lr_decay_style"] == "constant":
        idle |= {"min_lr", "decoupled_min_lr", "lr_decay_samples"}
    if schedule["lr_decay_style"] != "WSD":
        idle |= {"lr_wsd_decay_samples", "lr_wsd_decay_style"}
    if schedule["decoupled_lr"] is None:
        idle.add("decoupled_min_lr")
    if not schedule["lr_warmup_samples"]:
        idle.add("lr_warmup_init")
    if schedule["weight_decay_incr_style"] == "constant":
        idle.add("start_weight_decay")
    return {(name,): value for name, value in schedule.items() if name not in idle}


def _check_same_checkpoint(seen: list[object]) -> None:
    """Each rank opened it alone, and a stale mount or a node's own copy can differ."""
    if odd := [rank for rank, checkpoint in enumerate(seen) if checkpoint != seen[0]]:
        raise UserError(
            f"Rank {odd[0]} finds another checkpoint than rank 0. --load and --pretrained-checkpoint must hold the "
            "same on all nodes; if they share the folder, that node's view of it is stale, so start again."
        )


def _sample_of(source: Source) -> str | None:
    """Tells apart models of one shape. In another format than ours, one small weight has to do."""
    if source.fingerprint:
        return source.fingerprint
    stored = source.tensors["weight"].get(source.spec.head.norm.parameters()[0][0].name)
    with naming_last_good(source.path):
        return checksum(bytes_of(stored.read())) if stored else None


def _unshared_warning(visible: list[bool]) -> list[str]:
    """Warns of ranks that do not see --save.

    It is no error, since a network file system may be slow to show a new folder.
    """
    if all(visible):
        return []
    return [
        f"warning: --save on {rank_list(rank for rank, sees in enumerate(visible) if not sees)} does not seem to be "
        "rank 0's folder, so saving may fail. It must be one folder that all nodes share."
    ]


def _union(sets: list[set[str]]) -> set[str]:
    return set().union(*sets)


def _without_new(state: State, own: set[str], source: Source, engine: Engine) -> State:
    """Leaves out the tensors of a user's block that the checkpoint lacks, so that they get their initial values."""
    for kind in state.keys() - {"weight"}:
        if lacking := {shard.name for shard in state[kind] if shard.name in own} - source.tensors[kind].keys():
            raise UserError(
                f"{source.path} did not train {listing(lacking)}. Start a new run from it with --finetune, or pass "
                "--no-load-optim to go on with a new optimizer and schedule clock."
            )
    new = own - source.tensors["weight"].keys()
    engine.store.draw(engine.config.run.seed, new)
    return {kind: [shard for shard in shards if shard.name not in new] for kind, shards in state.items()}
