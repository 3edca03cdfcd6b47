"""Where checkpoints go, where a run starts from, and how much of it is restored."""

import os
import re
from dataclasses import dataclass

from megatron.config.flag import flag

HUB = "hf://"
# No stranger can own these names on the hub, and they are no usual names for a folder of runs.
PUBLISHERS = {
    *("allenai", "deepseek-ai", "EleutherAI", "google", "HuggingFaceTB", "ibm-granite", "meta-llama", "microsoft"),
    *("mistralai", "moonshotai", "nvidia", "openai", "openai-community", "Qwen"),
}


def hub_name(text: str) -> str | None:
    """Returns the repository on the Hugging Face hub that a user's text names, or None if the text is a path.

    A mistyped path must not be sent to the hub, where a stranger may own that name. So a name without the prefix counts
    only if it is a known publisher's or has been downloaded before, and no folder here begins like it.
    """
    if text.startswith(HUB):
        return text.removeprefix(HUB)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text) or os.path.lexists(text.split("/")[0]):
        return None
    if text.rpartition("/")[0] in PUBLISHERS:
        return text
    from huggingface_hub import constants

    downloads = os.path.join(constants.HF_HUB_CACHE, f"models--{text.replace('/', '--')}", "snapshots")
    return text if os.path.isdir(downloads) else None


def may_mean_the_hub(text: str) -> bool:
    return text.startswith(HUB) or (
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text)) and not os.path.lexists(text.split("/")[0])
    )


def hub_advice(text: str, ownerless: bool = False) -> str:
    """Returns a sentence to add to the message about a missing path, if the path looks like a name on the hub.

    With `ownerless`, one word looks like such a name too, as `gpt2` does.
    """
    if may_mean_the_hub(text) or (ownerless and re.fullmatch(r"\w[\w-]*", text)):
        return f" For a model on the Hugging Face hub, write {HUB}{text}."
    return ""


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """Checkpoints"""

    save: str | None = flag(None, "Folder for checkpoints. Every rank must see it.", never_empty=True)
    save_interval: int | None = flag(
        None, "Iterations between saves.", aliases=("--persistent-save-interval",), least=1
    )
    save_retain_interval: int | None = flag(
        None, "After a save, remove the one before, unless at a multiple of this.", least=1
    )
    non_persistent_save_interval: int | None = flag(
        None, "Also keep one rolling checkpoint, renewed this often.", least=1
    )
    async_save: bool = flag(False, "Write in the background; training waits only for the copy to host memory.")
    no_save_optim: bool = flag(False, "Save weights and position, without the optimizer's state.")
    no_save_rng: bool = flag(False, "No effect: dropout follows from the seed and the iteration.")
    load: str | None = flag(
        None,
        "Start from this: our checkpoints, Megatron's, a Hugging Face folder, or hf://OWNER/NAME.",
        never_empty=True,
    )
    ckpt_step: int | None = flag(None, "Load this iteration, not the newest.", least=0)
    finetune: bool = flag(False, "Load the weights alone, and start at iteration 0.")
    pretrained_checkpoint: str | None = flag(
        None, "Fine-tune from this, while --load holds no checkpoint.", never_empty=True
    )
    use_checkpoint_args: bool = flag(
        False, "Take the model's sizes, its dropout and the tokenizer from the checkpoint too."
    )
    exit_on_missing_checkpoint: bool = flag(False, "Fail if there is nothing to load, even where --load is --save.")
    no_load_optim: bool = flag(False, "Resume with a new optimizer, loss scale and schedule clock.")
    no_load_rng: bool = flag(False, "No effect: dropout follows from the seed and the iteration.")
    override_opt_param_scheduler: bool = flag(
        False, "Resume with the flags' schedule, not the saved one.", aliases=("--override-opt_param-scheduler",)
    )
    use_checkpoint_opt_param_scheduler: bool = flag(
        False, "Resume with the saved schedule, not the flags'.", aliases=("--use-checkpoint-opt_param-scheduler",)
    )
    allow_data_change: bool = flag(False, "Resume although the data, blend, seed or length changes the sample order.")
    allow_recipe_change: bool = flag(False, "Resume although the checkpoint was trained with another Recipe.")
    allow_tokenizer_change: bool = flag(False, "Go on although the tokenizer is not the checkpoint's or the data's.")
    extend_vocab: bool = flag(False, "Start a larger tokenizer's new tokens at the mean row, adding rows if needed.")
    extend_context: bool = flag(
        False, "Resume at the same token count with another --seq-length, RoPE base or scaling, or window."
    )

    def is_save(self, text: str) -> bool:
        """Says whether this names the `--save` folder, which need not exist yet, and is then no name on the hub."""
        return self.save is not None and os.path.realpath(text) == os.path.realpath(self.save)

    @property
    def supplies_model(self) -> bool:
        """Says whether the model's flags may be left out, because what is loaded gives them."""
        named = [text for text in (self.load, self.pretrained_checkpoint) if text]
        hugging_face = any(
            (may_mean_the_hub(text) and not self.is_save(text))
            or any(os.path.isfile(os.path.join(text, name)) for name in ("config.json", "adapter_config.json"))
            for text in named
        )
        return self.use_checkpoint_args or hugging_face

    def problems(self) -> list[str]:
        found = []
        if self.save is not None and self.save_interval is None:
            found.append("--save needs --save-interval: say how many iterations lie between saves.")
        every, retain = self.save_interval, self.save_retain_interval
        if every and retain and retain % every:
            found.append(f"--save-retain-interval {retain} must be a multiple of --save-interval {every}.")
        if self.load is None and self.pretrained_checkpoint is None:
            needy = {
                "--ckpt-step": self.ckpt_step is not None,
                "--use-checkpoint-args": self.use_checkpoint_args,
                "--exit-on-missing-checkpoint": self.exit_on_missing_checkpoint,
                "--finetune": self.finetune,
                "--extend-vocab": self.extend_vocab,
            }
            found += [f"{name} needs --load or --pretrained-checkpoint." for name, on in needy.items() if on]
        if self.ckpt_step is not None and self.load is not None and self.pretrained_checkpoint is not None:
            found.append(
                "--ckpt-step would pick from --pretrained-checkpoint at the first start and from --load at a restart. "
                "Drop it, and name the iteration's own folder in --pretrained-checkpoint."
            )
        if self.override_opt_param_scheduler and self.use_checkpoint_opt_param_scheduler:
            found.append("Pass only one of --override-opt-param-scheduler and --use-checkpoint-opt-param-scheduler.")
        return found
