"""What a flag affects. Resumes and exports compare models by these records, and keep no lists of their own."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from functools import cache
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
        for section in self.sections:
            if (value := getattr(section, name, MISSING)) is not MISSING:
                setattr(self, name, value)  # so that the next read needs no search
                return value
        raise AttributeError(name)


def affecting(subject: Subject, *sections: Any) -> dict[str, Effect]:
    """Returns the flags' effects on this subject, by the name of the field."""
    effects = {each.name: each.metadata.get("affects") for section in sections for each in fields(section)}
    return {name: effect for name, effect in effects.items() if effect and effect.on == subject}


@cache
def _compared(subject: Subject, *kinds: type) -> dict[tuple[str, ...], Effect]:
    """Returns the effects on this subject, by the names of the fields that are compared as one."""
    effects = affecting(subject, *kinds)
    return {
        tuple(other for other in effects if effects[other] is effect) if effect.meaning else (name,): effect
        for name, effect in effects.items()
    }


def meanings(subject: Subject, *sections: Any) -> dict[tuple[str, ...], Any]:
    """Returns what the fields that affect `subject` amount to here: `--ffn-hidden-size 128` equals a default of 128."""
    flags = _Joined(*sections)
    return {
        names: effect.meaning(flags) if effect.meaning else getattr(flags, names[0])
        for names, effect in _compared(subject, *map(type, sections)).items()
        if effect.when(flags)
    }
