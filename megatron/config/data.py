"""Where samples come from, and the tokenizer that made them."""

import math
import re
from dataclasses import dataclass, fields
from os.path import basename
from typing import Literal

from megatron.config.effects import ORDER, Effect
from megatron.config.flag import flag, quoted

TokenizerType = Literal[
    "GPT2BPETokenizer",
    "HuggingFaceTokenizer",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
    "Llama2Tokenizer",
    "TikTokenizer",
    "NullTokenizer",
    "SFTTokenizer",
]
OWN_FLAGS = {
    "GPT2BPETokenizer": ("vocab_file", "merge_file"),
    "HuggingFaceTokenizer": ("tokenizer_model", "tokenizer_hf_no_include_special_tokens"),
    "TikTokenizer": ("tokenizer_model", "vocab_size", "tiktoken_pattern", "tiktoken_num_special_tokens"),
    "NullTokenizer": ("vocab_size", "null_tokenizer_eod_id", "null_tokenizer_pad_id"),
}
# Megatron takes the numbers in --split and drops the rest. We allow any one sign between them, but no word or gap.
SHARES = re.compile(r"""[\s'"[({]*[.0-9]++%?((\s*+[^\w\s]\s*+|\s++)[.0-9]++%?)*[\s,/'"\])}]*|[0-9]+(_[0-9]+)+""")
# Paths count by their last part, so that a corpus may move. Only the training share of --split counts.
BLEND = Effect("order", lambda d: " ".join(map(basename, d.blend)), when=lambda d: d.blend)
SPLIT = Effect("order", lambda d: f"{d.shares[0]} for training", when=lambda d: d.data_path)


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    """Tokenizer"""

    tokenizer_type: TokenizerType = flag("GPT2BPETokenizer", "Kind of tokenizer.")
    vocab_file: str | None = flag(None, "vocab.json, for GPT2BPETokenizer.")
    merge_file: str | None = flag(None, "merges.txt, for GPT2BPETokenizer.")
    tokenizer_model: str | None = flag(
        None, "SentencePiece model, tiktoken ranks, a Hugging Face folder or file, or hf://OWNER/NAME."
    )
    vocab_size: int | None = flag(
        None, "Size of NullTokenizer or TikTokenizer. The others have their own.", least=1, below=2**31
    )
    tokenizer_hf_no_include_special_tokens: bool = flag(False, "Leave out the BOS that a Hugging Face tokenizer adds.")
    tiktoken_pattern: Literal["v1", "v2"] | None = flag(None, "How TikTokenizer cuts text into words.")
    tiktoken_num_special_tokens: int = flag(
        1000, "Ids that TikTokenizer reserves before its ranks.", least=3, most=2**20
    )
    null_tokenizer_eod_id: int | None = flag(
        None, "NullTokenizer's end of document. Default: its last id.", least=0, below=2**31
    )
    null_tokenizer_pad_id: int = flag(-1, "NullTokenizer's padding id, left out of the loss. -1 is none.", least=-1)

    def __post_init__(self) -> None:
        if self.tokenizer_type == "SFTTokenizer":  # the same tokenizer; the parser adds its prompt format
            object.__setattr__(self, "tokenizer_type", "HuggingFaceTokenizer")

    @property
    def unread(self) -> list[str]:
        """The fields that are set, and belong to other types."""
        own = ("tokenizer_type", *OWN_FLAGS.get(self.tokenizer_type, ("tokenizer_model",)))
        return [each.name for each in fields(self) if each.name not in own and getattr(self, each.name) != each.default]


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Data"""

    data_path: tuple[str, ...] = flag(
        (), "PREFIX..., or WEIGHT PREFIX...: .bin/.idx pairs that --split divides.", BLEND, never_empty=True
    )
    split: str | None = flag(
        None, "Shares of train, valid and test in each file. Default: 969,30,1.", SPLIT, never_empty=True
    )
    train_data_path: tuple[str, ...] = flag(
        (), "Like --data-path, with whole files for training.", BLEND, never_empty=True
    )
    valid_data_path: tuple[str, ...] = flag((), "Like --data-path, with whole files for validation.")
    test_data_path: tuple[str, ...] = flag((), "Like --data-path, with whole files for the test.")
    data_args_path: str | None = flag(None, "A file that holds the words of --data-path.")
    per_split_data_args_path: str | None = flag(None, 'A JSON file with such words under "train", "valid" and "test".')
    mock_data: bool = flag(False, "Train on synthetic counting sequences.", ORDER)
    data_cache_path: str | None = flag(None, "Folder for sample indexes. Default: index-cache/ beside the data.")
    dataloader_type: Literal["single", "cyclic"] = flag("single", "Read once in order, or reshuffle every pass.", ORDER)
    mid_level_dataset_surplus: float = flag(
        0.005, "Spare samples that each dataset of a weighted blend gets.", least=0, most=100
    )
    eod_mask_loss: bool = flag(False, "No loss on the token that follows an end of document.")
    reset_position_ids: bool = flag(False, "Learned positions restart after an end of document.")
    reset_attention_mask: bool = flag(False, "Attention does not reach back over an end of document.")
    dataloader_inter_document_masking: bool = flag(
        False, "Both resets, at the .idx file's bounds or a sample's cu_seqlens."
    )
    train_on_pad_token: bool = flag(False, "Treat the tokenizer's pad token like any other, even where it pads.")
    multiple_validation_sets: bool = flag(False, "Report a loss for each validation dataset, without blending them.")
    validation_set_names: tuple[str, ...] = flag((), "Names for --multiple-validation-sets. Default: the files'.")
    continue_datasets: bool = flag(False, "On resume with a new blend or length, go on where each dataset stood.")

    @property
    def blend(self) -> tuple[str, ...]:
        return self.data_path or self.train_data_path

    @property
    def masks_documents(self) -> bool:
        return self.reset_attention_mask or self.dataloader_inter_document_masking

    @property
    def shares(self) -> tuple[float, ...]:
        """The train, valid and test shares of `--split`, which sum to 1. Raises ValueError if it has none."""
        text = "969,30,1" if self.split is None else self.split
        numbers = [float(word) for word in re.findall(r"[.0-9]+", text)]
        if len(numbers) > 3 or not 0 < sum(numbers) < math.inf or re.search(r"(?<![.0-9])-[.0-9]|[0-9][eE]", text):
            raise ValueError(text)
        return tuple(number / sum(numbers) for number in [*numbers, 0.0, 0.0][:3])

    @property
    def given_sources(self) -> list[str]:
        """The flags in use that say where the data comes from."""
        per_split = [part for part in ("train", "valid", "test") if getattr(self, f"{part}_data_path")]
        sources = {
            "--data-path": self.data_path,
            "--data-args-path": self.data_args_path,
            **{f"--{part}-data-path": True for part in per_split[:1]},
            "--per-split-data-args-path": self.per_split_data_args_path,
            "--mock-data": self.mock_data,
        }
        return [name for name, value in sources.items() if value]

    def problems(self) -> list[str]:
        found = []
        per_split = self.train_data_path or self.valid_data_path or self.test_data_path
        if len(given := self.given_sources) > 1:
            found.append(f"{' and '.join(given)} each say where the data comes from; keep one.")
        if self.split is not None and (per_split or self.per_split_data_args_path):
            found.append("--split divides --data-path only; per-split paths use their whole files. Drop --split.")
        try:
            readable = self.shares and (self.split is None or SHARES.fullmatch(self.split))
        except ValueError:
            readable = None
        if not readable:
            found.append(
                f"--split {quoted(str(self.split))} must be one to three shares, such as 969,30,1: numbers with none "
                "missing, and not all zero."
            )
        if self.validation_set_names and not self.multiple_validation_sets:
            found.append("--validation-set-names needs --multiple-validation-sets.")
        if self.multiple_validation_sets and self.mock_data:
            found.append("--multiple-validation-sets needs data files; --mock-data has one validation set.")
        if self.continue_datasets and self.dataloader_type == "cyclic":
            found.append("--continue-datasets needs --dataloader-type single: cyclic keeps no place in a dataset.")
        return found


@dataclass(frozen=True, kw_only=True)
class ChatConfig:
    """Conversations"""

    sft: bool = flag(False, "The data flags name files of conversations; train on the assistant's turns.")
    chat_template: str | None = flag(None, "A Jinja file, or the template's text. Default: the tokenizer's.")
    sft_tokenizer_prompt_format: Literal["nemotron-h-aligned", "nemotron-nano-v2", "identity", "default"] | None = flag(
        None, "A template of Megatron's, or default: the tokenizer's, with prompts trained. SFTTokenizer has the first."
    )
    no_calculate_per_token_loss: bool = flag(
        False, "With --sft: average each micro-batch's loss alone, as Megatron does."
    )
    workers: int | None = flag(None, "Processes that tokenise conversations. Default: one a core.", least=1, most=1024)
    encoding: str = flag("utf-8", "Encoding of the files of conversations.")
    skip_bad_lines: bool = flag(False, "Skip and count conversations that are broken, or that the template refuses.")
    max_document_chars: int = flag(2**24, "Longest conversation, in characters of its file.", least=1, most=2**30)

    def problems(self) -> list[str]:
        if self.chat_template and self.sft_tokenizer_prompt_format not in (None, "default"):
            return ["--chat-template and --sft-tokenizer-prompt-format both give the template; keep one."]
        return []
