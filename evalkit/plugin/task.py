"""Task plugins, with their samples."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from .base import Plugin
from .dataset import Context
from .scorer import Answer, Scores
from .turn import Message, Part


@dataclass(frozen=True)
class Sample:
    """Its id is a hash of `question`, `values`, `subset`, `media`, `tools` and `history`, and then its `variant`."""

    question: str
    reference: str
    subset: str | None = None
    values: Mapping[str, str] = field(default_factory=dict)  # for the template's other placeholders
    labels: Sequence[str] = ()  # every possible answer, for `--constrain` and the placeholder {labels}
    details: Any = None  # JSON that scoring needs beside the reference
    solution: str | None = None  # the reply when it serves as an example; left out, it is the reference
    media: Sequence[Part | Callable[[], Part]] = ()  # a function is called when the sample is asked, to save memory
    tools: Sequence[Mapping[str, Any]] = ()
    history: Sequence[Message] = ()  # before the question, such as a system message
    # Samples that differ only in these two are one question, asked in several ways. Each way has a score of its own.
    variant: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)  # request fields that beat the flags
    tokens: int | None = None  # the length that the server should count, with the task's own template
    key: str | None = None  # its id is a hash of this alone, for a text that is made to fit each model's tokenizer


class Task(Plugin):
    """Samples, and how to score a reply to one."""

    template: ClassVar[str] = "{question}"  # of the last user message, unless `--prompt-template` is given
    version: ClassVar[int | str] = 1  # stored with each score; raise it when scoring changes
    needs_tools: ClassVar[bool] = False  # a sample without any is an error, unless `--tools` is given
    needs_judge: ClassVar[bool] = False  # it is refused without `--judge-url`
    has_own_score: ClassVar[bool] = True  # if not, `score` is never called
    has_data: ClassVar[bool] = False  # among several tasks, a file that `--dataset-path` names is not for it

    @property
    def metric(self) -> str:
        """What the mean score is called. One named `1 - X` is shown with X beside it."""
        return "accuracy"

    def load(self, context: Context) -> Iterable[Sample]:
        raise NotImplementedError

    def examples(self, context: Context) -> Iterable[Sample]:
        """For `--few-shot`, in order. If there are none, other samples serve."""
        return ()

    def score(self, answer: Answer, reference: str, details: Any) -> Scores:
        raise NotImplementedError
