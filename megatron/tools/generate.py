"""Samples text from a checkpoint of ours, Megatron's or Hugging Face's.

    python tools/generate.py --load CHECKPOINT --prompt "Once upon a time"
    python tools/generate.py --load CHECKPOINT --chat --prompt "Hello"

It runs the training model, with a key-value cache: a way to look at a run, not to serve it. Under torchrun the
ranks share the model by tensor parallelism. The tokenizer is the checkpoint's, unless flags name one.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from megatron.checkpoint import Source
from megatron.checkpoint.opening import naming_last_good, open_existing
from megatron.config import Config, parse, parse_sections, validate
from megatron.config.data import ChatConfig, TokenizerConfig
from megatron.config.flag import flag, option
from megatron.conversations.chat import Chat, ChatSettings
from megatron.conversations.formats import Conversation
from megatron.conversations.parts import date_of_run
from megatron.data.tokenizers import Tokenizer, build_tokenizer
from megatron.engine.step import Engine
from megatron.errors import UserError
from megatron.launch import startup
from megatron.launch.teardown import Groups
from megatron.parallel.mesh import Mesh


@dataclass(frozen=True, kw_only=True)
class GenerateFlags:
    """Sampling"""

    load: str = flag(help="A run's folder, one checkpoint, a Hugging Face folder, or hf://OWNER/NAME.")
    ckpt_step: int | None = flag(None, "Load this iteration, not the newest.", least=0)
    prompt: str = flag("", "Text to continue. Default: the start of a document.")
    chat: bool = flag(False, "Take --prompt as a user's message, and print the assistant's answer.")
    system_prompt: str | None = flag(None, "With --chat: a system message.")
    chat_template: str | None = flag(None, "With --chat: a Jinja file. Default: the checkpoint's.", never_empty=True)
    max_new_tokens: int = flag(100, "Stop after this many tokens, or at the end of a document.", least=1, most=10**6)
    temperature: float = flag(1.0, "Divide the logits by this; 0 always takes the likeliest token.", least=0)
    top_k: int | None = flag(None, "Draw among this many likeliest tokens.", least=1)
    top_p: float = flag(
        1.0, "Draw among the likeliest tokens that hold this share of the probability.", above=0, most=1
    )
    seed: int = flag(1234, "Fixes the draws.", least=0)
    bf16: bool = flag(False, "Compute in bfloat16.")
    lora_base: str | None = flag(None, "Where the adapters' base is, if not where they say.", never_empty=True)
    allow_recipe_change: bool = flag(False, "Take a checkpoint of a Recipe's own block for the stock model.")

    def problems(self) -> list[str]:
        if self.chat:
            return [] if self.prompt else ["--chat needs --prompt, the user's message."]
        return [f"{option(name)} needs --chat." for name in ("system_prompt", "chat_template") if getattr(self, name)]


def main(argv: Sequence[str] | None = None) -> None:
    flags, named = parse_sections(argv, GenerateFlags, TokenizerConfig, about=__doc__)
    source = open_existing(flags.load, flags.ckpt_step, base=flags.lora_base).as_stock(flags.allow_recipe_change)
    for notice in source.notices:
        print(notice, file=sys.stderr)
    tokenizer_flags = source.tokenizer if named == TokenizerConfig() else named
    tokenizer = build_tokenizer(tokenizer_flags)
    prompt, stops = _prompt_and_stops(flags, tokenizer_flags, tokenizer)
    if max(prompt, default=tokenizer.eod) >= source.model.vocab_size:
        raise UserError(
            f"The tokenizer has ids past the {source.model.vocab_size} rows of {source.path}. Name its own."
        )
    config = _config(source, flags, max(len(prompt), 1))

    with Groups() as groups:
        groups.mesh = mesh = Mesh(config, startup.start(config))
        engine = Engine(config, mesh, draw=False)
        with naming_last_good(source.path):
            source.check_shapes()
            source.load({"weight": engine.state()["weight"]})
        engine.weights_changed()
        new = list(sample(engine, tokenizer, prompt or [tokenizer.eod], stops, flags))
        if mesh.rank == 0:
            print(tokenizer.decode(new if flags.chat else prompt + new))
            if flags.chat and len(new) == flags.max_new_tokens:
                print(f"The answer was cut at --max-new-tokens {flags.max_new_tokens}.", file=sys.stderr)


def _prompt_and_stops(
    flags: GenerateFlags, config: TokenizerConfig, tokenizer: Tokenizer
) -> tuple[list[int], set[int]]:
    """Returns the ids to continue, and those that end the sample."""
    chat = None
    if flags.chat:
        settings = ChatSettings.of(ChatConfig(chat_template=flags.chat_template), config, tokenizer, date_of_run(None))
        chat = Chat(settings, tokenizer)
    try:
        if chat is None:
            return tokenizer.encode(flags.prompt), {tokenizer.eod}
        texts = {"system": flags.system_prompt, "user": flags.prompt}
        messages = [{"role": role, "content": text} for role, text in texts.items() if text]
        return chat.prompt(Conversation(messages)), chat.stop_ids
    except ValueError as error:
        raise UserError(f"--prompt cannot be encoded: {error}.") from None


def _config(source: Source, flags: GenerateFlags, prompt_length: int) -> Config:
    """The checkpoint's model as a job that never trains. It names SGD, which has the least optimizer state."""
    limit, world = source.model.max_position_embeddings, startup.world_size()
    if prompt_length > limit:
        raise UserError(f"--prompt has {prompt_length} tokens, and the model takes at most {limit}. Shorten it.")
    job = "--load . --use-checkpoint-args --micro-batch-size 1 --train-iters 1 --lr 0 --optimizer sgd"
    config = parse([*job.split(), "--input-split-dim", "none", "--tensor-model-parallel-size", str(world)], world)
    config = config.replace(**asdict(source.model), **asdict(source.moe), bf16=flags.bf16)
    # A capacity would make a token's experts depend on the tokens after it.
    length = min(limit, prompt_length + flags.max_new_tokens)
    return validate(config.replace(seq_length=length, moe_expert_capacity_factor=None))


def sample(
    engine: Engine, tokenizer: Tokenizer, prompt: list[int], stops: set[int], flags: GenerateFlags
) -> Iterator[int]:
    """Past the model's longest sequence, it sees only the latest tokens."""
    tokens, generator = list(prompt), torch.Generator().manual_seed(flags.seed)
    model, done = engine.config.model, 0
    cache: dict[Any, Any] = {}
    for _ in range(flags.max_new_tokens):
        # All positions change when the window slides, and when LongRoPE turns to its factors for long sequences.
        turns_long = model.rope_kind == "longrope" and done == model.yarn_original_max_position_embeddings
        if len(tokens) > model.seq_length or turns_long:
            cache, done = {}, 0
        seen = torch.tensor([tokens[-model.seq_length :]], device=engine.mesh.device)
        logits = engine.logits(seen, cache, done)[0, -1, : tokenizer.size].cpu().double()  # padding rows are no tokens
        if not logits.isfinite().all():
            raise UserError(f"The model in {flags.load} gives logits that are not finite. Try an earlier --ckpt-step.")
        done = len(tokens)
        tokens.append(draw(logits, flags, generator))
        if tokens[-1] in stops:
            return
        yield tokens[-1]


def draw(logits: Tensor, flags: GenerateFlags, generator: torch.Generator) -> int:
    if flags.temperature == 0:
        return int(logits.argmax())
    ranked, ids = logits.sort(descending=True, stable=True)
    chances = ((ranked[: flags.top_k] - ranked[0]) / flags.temperature).softmax(0)
    chances = chances[chances.cumsum(0) - chances < flags.top_p]
    return int(ids[torch.multinomial(chances, 1, generator=generator)])
