"""The keys of a task's file, and what they mean."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from evalkit.plugin import EvalkitError, Options, Scorer, find_scorer, option, suggest

from .columns import key_of

JUDGE, LETTER = "judge", "letter"
_HUB = "hf:"
_PLACEHOLDER = re.compile(r"(\\[A-Za-z]+)?\{(\w+)\}")  # after a LaTeX command, as in \boxed{x}, it is only text
_BUILT_IN_PLACEHOLDERS = ("question", "context", "choices", "labels")
# Flags whose default a file may set. One that is passed around must not be able to choose a server, or to run code.
_FLAGS = (
    *("prompt_column", "answer_column", "choices_column", "answer_format", "encoding", "skip_bad_rows"),
    *("few_shot", "samples", "max_tokens", "temperature", "top_p", "stop", "judge_rubric"),
)


class Declaration(Options):
    """Its options are the keys of the file. They are never flags."""

    description: str = option("")
    dataset_path: str | None = option(None)
    modelscope_id: str | None = option(None)
    files: tuple[str, ...] = option(())
    example_files: tuple[str, ...] = option(())
    prompt_template: str | None = option(None)
    subset_column: str | None = option(None)
    solution_column: str | None = option(None)
    wrong_columns: tuple[str, ...] = option(())
    unused_columns: tuple[str, ...] = option(())
    shuffle: bool = option(True)
    scorers: Any = option(None)
    flags: dict[str, Any] = option({})

    @classmethod
    def of(cls, keys: Mapping[str, Any], folder: Path) -> Self:
        task_keys = [name for name in cls.declared() if name != "flags"]
        if unknown := [name for name in keys if name not in (*task_keys, *_FLAGS)]:
            hint = suggest(unknown[0], [*task_keys, *_FLAGS]) or f" It may have: {', '.join([*task_keys, *_FLAGS])}."
            raise EvalkitError(f"There is no key {unknown[0]}.{hint}")
        made = cls.build({**keys, "flags": None})
        made.flags.update({name: keys[name] for name in _FLAGS if name in keys})
        if made.dataset_path and not made.hub:
            made.flags["dataset_path"] = str(folder / Path(made.dataset_path).expanduser())
        if str(made.flags.get("judge_rubric")).startswith("@"):
            raise EvalkitError("Write the judge_rubric in the file itself, without an @.")
        made.check_template()
        return made

    @property
    def hub(self) -> str | None:
        path = self.dataset_path or ""
        return path.removeprefix(_HUB) if path.startswith(_HUB) else None

    @cached_property
    def named_scorers(self) -> dict[str, dict[str, Any]]:
        """Each scorer's options, by its name."""
        by_name: dict[str, dict[str, Any]] = {}
        for item in self.scorers if isinstance(self.scorers, list) else [self.scorers]:
            options = dict(item) if isinstance(item, dict) else {"name": item}
            name = options.pop("name", None)
            if not isinstance(name, str) or name in by_name:
                raise EvalkitError('It needs its scorers, each named once, such as: scorers = ["exact", "f1"].')
            by_name[name] = options
        if not by_name:
            raise EvalkitError('Its list of scorers is empty. Name one, such as: scorers = ["exact"].')
        if LETTER in by_name and by_name.keys() - {LETTER, JUDGE}:
            raise EvalkitError("The scorer letter reads the rows as multiple choice, so it goes with no other.")
        return by_name

    @cached_property
    def local_scorers(self) -> dict[str, Scorer]:
        """The scorers other than the judge. They score each reply as it arrives."""
        return {name: find_scorer(name, **options) for name, options in self.named_scorers.items() if name != JUDGE}

    @property
    def scoring_version(self) -> str:
        """It changes with the file's scorers, their options and their own versions."""
        described = [
            f"{name}.{scorer.version}" + (json.dumps(scorer.changed(), sort_keys=True) if scorer.changed() else "")
            for name, scorer in self.local_scorers.items()
        ]
        return "+".join(described) or "1"

    @cached_property
    def columns(self) -> list[str]:
        """The template's placeholders that stand for a column."""
        placeholders = _PLACEHOLDER.finditer(self.prompt_template or "")
        return list(dict.fromkeys(m[2] for m in placeholders if not m[1] and m[2] not in _BUILT_IN_PLACEHOLDERS))

    def check_template(self) -> None:
        template = self.prompt_template
        if template is None:
            return
        if LETTER in self.named_scorers and "{choices}" not in template:
            raise EvalkitError("Its prompt_template needs {choices}, or the model is not shown the options.")
        if "{question}" in template:
            return
        if not self.columns:
            raise EvalkitError("Its prompt_template needs {question}, or a column's name in braces.")
        asked = key_of(self.flags.setdefault("prompt_column", self.columns[0]))
        if asked not in map(key_of, self.columns):
            raise EvalkitError(f"Its prompt_template needs {{question}}, or the model is not shown {asked}.")

    def whole_template(self, usual: str) -> str:
        """Return the template with a place for a row's passage. Where there is none, that leaves no trace."""
        template = self.prompt_template or usual
        return template if "{context}" in template else f"{{context}}\n\n{template}"
