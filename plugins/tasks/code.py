"""HumanEval and MBPP, whose replies are Python functions."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from evalkit.plugin import Answer, Context, Row, Sample, Score

from ..scorers.python_tests import PythonTests, code_of
from . import columns

_ASK = "Give the whole function in one Python code block."
_ENDS_OF_A_BODY = ["\nclass", "\ndef", "\n#", "\nif", "\nprint"]  # as in the paper that brought HumanEval
_MBPP = "google-research-datasets/mbpp"
_MBPP_TEST, _MBPP_EXAMPLES = range(11, 511), range(1, 11)  # the ids of its splits, in a file that has them all


class _Code(columns.FromRows):
    has_data = is_slow = True
    version = PythonTests.version
    metric = PythonTests.metric

    def check(self) -> None:
        PythonTests().check()

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        return PythonTests().score(answer, reference, details)


class HumanEval(_Code):
    """HumanEval's 164 Python functions, or your own in its layout: whether their tests pass, in a sandbox."""

    def load(self, context: Context) -> Iterator[Sample]:
        files = context.files("openai/openai_humaneval", "opencompass/humaneval")
        return columns.split(context, files, partial(self._sample, context.chat), "*/test*", "test*", "*HumanEval*")

    def _sample(self, chat: bool, row: Row) -> Sample:
        starter, fields = str(row.prompt()), columns.fields(row)
        solution = code_of(fields, "canonical_solution")
        return Sample(
            f"Complete this function. {_ASK}\n\n```python\n{starter.strip()}\n```" if chat else starter,
            solution.strip("\n"),
            self.subset(row),
            details=PythonTests().prepare([], fields),
            solution=solution and (f"```python\n{starter.lstrip()}{solution.rstrip()}\n```" if chat else solution),
            fields={} if chat else {"stop": _ENDS_OF_A_BODY},
            key=starter,
        )


class Mbpp(_Code):
    """MBPP's 500 short Python problems: whether their tests pass, in a sandbox."""

    def load(self, context: Context) -> Iterator[Sample]:
        rows, has_all = self._rows(context)
        if has_all:
            context.note("The file has all of MBPP's splits. Only the test split is asked, which is ids 11 to 510.")
        return (sample for number, sample in rows if number in _MBPP_TEST or not has_all)

    def examples(self, context: Context) -> Iterator[Sample]:
        rows, has_all = self._rows(context)
        if not has_all:
            files, parse = context.files(_MBPP), partial(self._sample, context.chat)
            rows = list(columns.other_split(context, files, parse, "full/prompt*", "prompt*"))
        return (sample for number, sample in rows if number in _MBPP_EXAMPLES or not has_all)

    def _rows(self, context: Context) -> tuple[list[tuple[int, Sample]], bool]:
        """Return the test split's file, and whether that has the other splits too, as the authors' own does."""
        files, parse = context.files(_MBPP), partial(self._sample, context.chat)
        rows = list(columns.split(context, files, parse, "full/test*", "test*", "*/test*", "*mbpp"))
        numbers = [number for number, _ in rows]
        return rows, min(numbers) in _MBPP_EXAMPLES and max(numbers) > _MBPP_TEST[-1]

    def _sample(self, chat: bool, row: Row) -> tuple[int, Sample]:
        """Return a row's id, or 0, and its sample."""
        fields, number = columns.fields(row), columns.cell(row, "task_id") or ""
        details, code = PythonTests().prepare([], fields), code_of(fields, "code").strip()
        fields.get("challenge_test_list")  # no published score uses these, so they need no note
        fields.get("source_file")
        asked = f"{str(row.prompt()).strip()}\n\nIt must pass these tests:\n\n{code_of(fields, 'test_list')}"
        sample = Sample(
            f"{asked}\n\n{_ASK}" if chat else f"{asked}\n\n```python\n",
            code,
            self.subset(row),
            details=details,
            solution=code and (f"```python\n{code}\n```" if chat else f"{code}\n```"),
            fields={} if chat else {"stop": ["\n```"]},
            key=asked,
        )
        return int(number) if number.isdecimal() else 0, sample
