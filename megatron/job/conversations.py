"""Prepares a job's conversations on all ranks, before the run's length is known."""

from collections.abc import Sequence
from contextlib import closing
from datetime import timedelta

from megatron.config import Config
from megatron.conversations.chat import Chat, ChatSettings
from megatron.conversations.parts import Conversations, date_of_run
from megatron.data.loader import in_turns
from megatron.data.tokenizers import Tokenizer
from megatron.job.agreement import Agreement
from megatron.job.checkpoints import Checkpoints
from megatron.parallel.host_group import HostGroup
from megatron.spec.timetable import Timetable

PATIENCE = timedelta(days=2)  # tokenising may outlast --distributed-timeout-minutes; the monitor sees a rank that dies


def prepare_conversations(
    config: Config,
    tokenizer: Tokenizer,
    checkpoints: Checkpoints,
    timetable: Timetable,
    hosts: Sequence[str],
    agreement: Agreement,
) -> Conversations:
    """One rank for each disk tokenises, and the others read its cache. Every rank must call it."""
    with closing(HostGroup(PATIENCE)) as peers:
        date = peers.share(date_of_run(checkpoints.data))

        def build() -> Conversations:
            chat = Chat(ChatSettings.of(config.chat, checkpoints.tokenizer_flags, tokenizer, date), tokenizer)
            return Conversations(chat, config.chat, config.data, timetable, checkpoints.progress)

        conversations = in_turns(peers, hosts, build)
    if len(hosts) > 1:
        facts = {f"the checksum of {label}": value for label, value in conversations.checksums.items()}
        agreement.require("conversations", facts, "Give every node the same files and the same chat template.")
    return conversations
