"""What a flag affects. Resumes and exports compare models by these records, and keep no lists of their own."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Literal

Subject = Literal["tensors", "logits", "order", "nothing"]


@dataclass(frozen=True, eq=False)
class Effect:
    """What a flag changes.

    `meaning` and `when` get one object with the fields and properties of all sections that are compared.
    """

    on: Subject
    meaning: Callable[[Any], Any] | None = None  # compared in place of the value. Several flags may share one record.
    when: Callable[[Any], object] = lambda flags: True  # else the flag does not apply, and is not compared


TENSORS = Effect("tensors")  # which tensors there are and what their entries mean: it can never change
LOGITS = Effect("logits")  # what else decides the logits: fine-tuning may change it, and a resume may not
ORDER = Effect("order")  # the order of samples
NOTHING = Effect("nothing")  # none of these, though it may change training, as dropout does


class _Joined:
    def __init__(self, *sections: Any) -> None:
        self.sections = sections

    def __getattr__(self, name: str) -> Any:
        return getattr(next(section for section in self.sections if hasattr(section, name)), name)


def affecting(subject: Subject, *sections: Any) -> dict[str, Effect]:
    """Returns the flags' effects on this subject, by the name of the field."""
    effects = {each.name: each.metadata.get("affects") for section in sections for each in fields(section)}
    return {name: effect for name, effect in effects.items() if effect and effect.on == subject}


def meanings(subject: Subject, *sections: Any) -> dict[tuple[str, ...], Any]:
    """What the fields that affect `subject` amount to here: `--ffn-hidden-size 128` equals a default of 128."""
    flags, effects, found = _Joined(*sections), affecting(subject, *sections), {}
    for name, effect in effects.items():
        names = tuple(other for other in effects if effects[other] is effect) if effect.meaning else (name,)
        if effect.when(flags):
            found[names] = effect.meaning(flags) if effect.meaning else getattr(flags, name)
    return found
