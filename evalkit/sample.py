"""What a task asks, what came back, and what that is worth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .turn import Message, Part


@dataclass(frozen=True)
class Sample:
    """Its id is a hash of `question`, `values`, `subset`, `media`, `tools` and `history`."""

    question: str
    reference: str
    subset: str | None = None
    values: Mapping[str, str] = field(default_factory=dict)  # for the template's other placeholders
    labels: Sequence[str] = ()  # every possible answer, for `--constrain` and the placeholder {labels}
    details: Any = None  # JSON that scoring needs beside the reference
    solution: str | None = None  # the reply when it serves as an example; left out, it is the reference
    media: Sequence[Part] = ()
    tools: Sequence[Mapping[str, Any]] = ()
    history: Sequence[Message] = ()  # before the question, such as a system message


@dataclass(frozen=True)
class Answer:
    """A reply's first choice, without its reasoning."""

    text: str
    tool_calls: Sequence[Mapping[str, str]] = ()  # each a `name`, and `arguments` as the server wrote them
    cut_off: bool = False  # by the output cap


@dataclass(frozen=True)
class Score:
    prediction: str | None  # None if the reply holds no answer
    value: float  # 1 is right, and none is higher
    weight: float = 1.0  # in the run's mean
