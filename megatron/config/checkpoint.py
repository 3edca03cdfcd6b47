"""Where checkpoints go, where a run starts from, and how much of it is restored."""

from dataclasses import dataclass

from megatron.config.flag import flag


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """Checkpoints"""

    save: str | None = flag(None, "Folder for checkpoints. Every rank must see it.")
    save_interval: int | None = flag(None, "Iterations between saves.", aliases=("--persistent-save-interval",))
    save_retain_interval: int | None = flag(None, "Remove older checkpoints, except at multiples of this.")
    non_persistent_save_interval: int | None = flag(None, "Also keep one rolling checkpoint, renewed this often.")
    async_save: bool = flag(False, "Write in the background; training waits only for the copy to host memory.")
    no_save_optim: bool = flag(False, "Save weights and position, without the optimizer's state.")
    no_save_rng: bool = flag(False, "No effect: dropout follows from the seed and the iteration.")
    load: str | None = flag(None, "Start from this: our checkpoints, Megatron's, or a Hugging Face folder or name.")
    ckpt_step: int | None = flag(None, "Load this iteration, not the newest.")
    finetune: bool = flag(False, "Load the weights alone, and start at iteration 0.")
    pretrained_checkpoint: str | None = flag(None, "Fine-tune from this, while --load holds no checkpoint.")
    use_checkpoint_args: bool = flag(False, "Take the model's flags from the checkpoint.")
    exit_on_missing_checkpoint: bool = flag(False, "Fail if there is nothing to load, instead of starting afresh.")
    no_load_optim: bool = flag(False, "Resume with a new optimizer, loss scale and schedule clock.")
    no_load_rng: bool = flag(False, "No effect: dropout follows from the seed and the iteration.")
    override_opt_param_scheduler: bool = flag(
        False, "Resume with the flags' schedule, not the saved one.", aliases=("--override-opt_param-scheduler",)
    )
    use_checkpoint_opt_param_scheduler: bool = flag(
        False, "Resume with the saved schedule, not the flags'.", aliases=("--use-checkpoint-opt_param-scheduler",)
    )
    allow_data_change: bool = flag(False, "Resume although the data, blend, seed or length changes the sample order.")
    extend_vocab: bool = flag(False, "Add embedding rows when the tokenizer is larger than the checkpoint's.")

    def problems(self) -> list[str]:
        found = []
        intervals = {
            "--save-interval": self.save_interval,
            "--save-retain-interval": self.save_retain_interval,
            "--non-persistent-save-interval": self.non_persistent_save_interval,
        }
        found += [f"{name} must be at least 1, not {n}." for name, n in intervals.items() if n is not None and n < 1]
        if self.save is not None and self.save_interval is None:
            found.append("--save needs --save-interval: say how many iterations lie between saves.")
        every, retain = self.save_interval, self.save_retain_interval
        if every and retain and retain % every:
            found.append(f"--save-retain-interval {retain} must be a multiple of --save-interval {every}.")
        if self.ckpt_step is not None and self.ckpt_step < 0:
            found.append(f"--ckpt-step must be at least 0, not {self.ckpt_step}.")
        if self.load is None and self.pretrained_checkpoint is None:
            needy = {
                "--ckpt-step": self.ckpt_step is not None,
                "--use-checkpoint-args": self.use_checkpoint_args,
                "--exit-on-missing-checkpoint": self.exit_on_missing_checkpoint,
                "--extend-vocab": self.extend_vocab,
            }
            found += [f"{name} needs --load or --pretrained-checkpoint." for name, on in needy.items() if on]
        if self.override_opt_param_scheduler and self.use_checkpoint_opt_param_scheduler:
            found.append("Pass only one of --override-opt-param-scheduler and --use-checkpoint-opt-param-scheduler.")
        return found
