"""Task plugins, with their samples, answers and scores."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from .base import Plugin
from .dataset import Context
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


class Task(Plugin):
    """Samples, and how to score a reply to one."""

    template: ClassVar[str] = "{question}"  # of the last user message, unless `--prompt-template` is given
    version: ClassVar[int] = 1  # stored with each score; raise it when scoring changes
    needs_tools: ClassVar[bool] = False  # a sample without any is an error, unless `--tools` is given

    @property
    def metric(self) -> str:
        """What the mean score is called. One named `1 - X` is shown with X beside it."""
        return "accuracy"

    def load(self, context: Context) -> Iterable[Sample]:
        raise NotImplementedError

    def examples(self, context: Context) -> Iterable[Sample]:
        """For `--few-shot`, in order. If there are none, other samples serve."""
        return ()

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        raise NotImplementedError
