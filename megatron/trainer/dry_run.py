"""`--dry-run`: a job's plan, on a machine that may have none of its files."""

import math
import os
from typing import Any

from megatron.config import Config, validate
from megatron.config.fit import USABLE
from megatron.config.layout import Layout
from megatron.config.notices import notices
from megatron.errors import summary
from megatron.planner import advice
from megatron.planner.cluster import cluster_of
from megatron.planner.memory import memory
from megatron.planner.rank import RankPlan
from megatron.planner.report import GIB, describe, section
from megatron.planner.search import Candidate, as_run
from megatron.spec.graphs import obstacle
from megatron.spec.model import spec_of
from megatron.spec.sublayers import absent_modules

USUAL_VOCABULARY = {"GPT2BPETokenizer": 50257, "HuggingFaceTokenizer": 128256, "TikTokenizer": 131072}  # else 32000


def dry_run(config: Config, recipe: Any = None) -> None:
    """Prints the plan. A file that is not there is no error, and what is assumed in its place is said."""
    config, assumed, of_checkpoint = _with_vocabulary(config)
    cluster, of_cluster = cluster_of(config)
    if config.data.given_sources and not config.data.mock_data:
        assumed.append("the data files are sound; a dry run does not open them")
    elif not config.data.mock_data:
        assumed.append("the real run will be given --data-path")
    if config.run.train_epochs is not None:
        assumed.append("--train-epochs comes to 1,000 iterations; the real run counts the conversations")
        config = config.replace(train_epochs=None, train_iters=1000)
    spec = None
    if config.own_code:
        from megatron.model.gpt import described_alone  # the recipe has imported PyTorch already

        try:
            spec = described_alone(config, recipe)
        except Exception as error:  # a user's code may need values, which the meta device does not have
            assumed.append(f"your block has the stock parameters, since it cannot be built here ({summary(error)})")
    lines = [
        *notices(config),
        *absent_modules(config, spec_of(config).sublayers),
        *of_checkpoint,
        *(f"Assumed: {each}." for each in assumed + of_cluster),
    ]
    if config.compute.cuda_graphs != "off" and (reason := obstacle(config)):
        lines.append(f"CUDA graphs: off, since {reason}.")
    if lines:
        lines.append("")
    print("\n".join([*lines, describe(config, config.world_size, spec, cluster.memory_gib)]))
    job, found = as_run(config, cluster, spec), list[Candidate]()
    print(section("Time", advice.time_lines(job)), flush=True)
    gib = cluster.memory_gib
    if gib and (config.run.gpu_memory or job.peak > USABLE * gib * GIB):
        found, lines = advice.fastest(config, cluster, gib, spec)
        print("", *lines, sep="\n")
    if config.run.plan_file:
        advice.write_plan(config.run.plan_file, config, job, found)


def rough_peak(config: Config) -> float:
    """Returns the peak in GiB, from the flags alone: no tokenizer, checkpoint or cluster file is read."""
    config = config.replace(padded_vocab_size=config.model.padded_vocab_size or _assumed_vocabulary(config))
    return max(memory(rank).peak for rank in RankPlan.all_of(config, Layout.of(config, config.world_size))) / GIB


def _assumed_vocabulary(config: Config) -> int:
    return config.tokenizer.vocab_size or USUAL_VOCABULARY.get(config.tokenizer.tokenizer_type, 32000)


def _with_vocabulary(config: Config) -> tuple[Config, list[str], list[str]]:
    """Returns the job with its vocabulary, what is assumed, and what start-up would say of the checkpoint."""
    assumed, said, flags = [], [], config.checkpoint
    sources = [source for source in (flags.load, flags.pretrained_checkpoint) if source]
    shapeless = flags.supplies_model and not config.model.num_layers
    if shapeless or (sources and all(os.path.exists(source) for source in sources[-1:])):
        from megatron.job.origin import find_origin  # imports PyTorch

        origin = find_origin(config)
        config, said = origin.config, [*(origin.source.notices if origin.source else ()), *origin.notices]
    elif sources:
        assumed.append(f"the flags describe the model, since {sources[-1]} is not here")
    if config.model.padded_vocab_size is None:
        size, tokenizer = config.tokenizer.vocab_size, config.tokenizer
        files = [tokenizer.vocab_file, tokenizer.merge_file]
        files = files if tokenizer.tokenizer_type == "GPT2BPETokenizer" else [tokenizer.tokenizer_model]
        if tokenizer.tokenizer_type == "NullTokenizer" or all(file and os.path.exists(file) for file in files):
            from megatron.data.tokenizers import build_tokenizer

            size = build_tokenizer(tokenizer).size
        else:
            source = "as --vocab-size says" if size else "as is usual for its type; --vocab-size gives another size"
            size = _assumed_vocabulary(config)
            assumed.append(f"the tokenizer, whose files are not here, has {size:,} tokens, {source}")
        unit = config.model.make_vocab_size_divisible_by
        config = config.replace(padded_vocab_size=math.ceil(size / unit) * unit)
    return validate(config), assumed, said
