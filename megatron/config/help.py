"""`--help`, from the dataclasses."""

import shutil
import textwrap
from collections.abc import Iterable, Sequence

from megatron.config.flag import Flag, flags_of

HELP_COLUMN = 44


def explain(flag: Flag) -> str:
    """The flag's help, with its default and other spellings."""
    notes = [flag.help]
    if flag.required:
        notes.append("Required.")
    elif flag.default not in (None, ()) and flag.type is not bool:
        default = " ".join(map(str, flag.default)) if isinstance(flag.default, tuple) else flag.default
        notes.append(f"Default: {default}.")
    if flag.aliases:
        notes.append(f"Also {', '.join(flag.aliases)}.")
    return " ".join(notes)


def title(section: type) -> str:
    return (section.__doc__ or "Flags").strip().splitlines()[0]


def help_text(about: str, sections: Iterable[type], topic: Sequence[str] = ()) -> str:
    """With a `topic`, only the flags whose group, name or help has one of its words."""
    width = max(min(shutil.get_terminal_size((120, 24)).columns, 120), 80)
    blocks = [] if topic else [about.strip()]
    for section in sections:
        lines = []
        for flag in flags_of(section):
            text = f"{title(section)} {flag.option} {explain(flag)}".lower()
            if topic and not any(word.lower() in text for word in topic):
                continue
            usage, indent = f"  {flag.option} {flag.placeholder}".ljust(HELP_COLUMN), " " * HELP_COLUMN
            if not usage.endswith("  "):
                lines.append(usage.rstrip())
                usage = indent
            lines += textwrap.wrap(
                explain(flag), width, initial_indent=usage, subsequent_indent=indent, break_on_hyphens=False
            )
        if lines:
            blocks.append("\n".join([f"{title(section)}:", *lines]))
    return "\n\n".join(filter(None, blocks)) or f"No flag mentions {' '.join(topic)}."


def exit_if_help_is_asked(argv: Sequence[str], about: str, sections: Iterable[type]) -> None:
    for at, word in enumerate(argv):
        if word in ("--help", "-h"):
            topic = [each for each in argv[at + 1 : at + 2] if not each.startswith("-")]
            print(help_text(about, sections, topic), flush=True)
            raise SystemExit(0)
