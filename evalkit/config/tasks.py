"""An eval's tasks, each a plugin or a file with its own options and data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import EvalkitError
from ..plugin import Task, registry
from .layers import read_options
from .workload import TaskSettings, is_task_file, task_name


def task_words(values: Mapping[str, Any]) -> list[str]:
    """Return the tasks that `--task` names."""
    words: list[str] = []
    for word in TaskSettings.declared()["task"].convert(values.get("task", ())):
        is_whole = ":" in word or Path(word).is_file()  # what follows a colon is for the plugin to read
        words += [word] if is_whole else filter(None, map(str.strip, word.split(",")))
    names = list(map(task_name, words))
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise EvalkitError(f"--task has {twice} twice. Give each task once, and each file a name of its own.")
    return words


def load_task_file(word: str) -> None:
    """Register the task that a file declares, under the word that names it. Any other word is left alone."""
    if not is_task_file(word):
        return
    path = Path(word).expanduser()
    if not path.is_file():
        raise EvalkitError(f"--task {word}: there is no such file.")
    keys = read_options(path, "a task's file", "scorers: [exact]")
    try:
        task = registry.find("task", "file").declare(keys, path.resolve().parent)
    except EvalkitError as error:
        raise EvalkitError(f"--task {word}: {error}") from error
    registry.register(word)(task)


def options_by_task(given: Mapping[str, Any], words: Sequence[str]) -> list[dict[str, Any]]:
    """Return what each of several tasks is given: all but the other tasks' own options and data."""
    if len(words) == 1:
        return [dict(given)]
    tasks: list[type[Task]] = [registry.find("task", word) for word in words]
    of_tasks, found = {name for task in tasks for name in task.declared()}, []
    for word, task in zip(words, tasks, strict=True):
        own = {name: value for name, value in given.items() if name not in of_tasks or name in task.declared()}
        if "dataset_path" in given and not (path := _data_of(word, task, str(own.pop("dataset_path")))):
            own.pop("prompt_column", None)
        elif "dataset_path" in given:
            own["dataset_path"] = path
        found.append(own | {"task": word})
    if "dataset_path" in given and not any("dataset_path" in own for own in found):
        raise EvalkitError(
            "Each of these tasks has its own data. To give them other data, make --dataset-path a folder with a file "
            f"or a folder named after each, such as {_stem(words[0])}.jsonl."
        )
    return found


def _stem(word: str) -> str:
    return task_name(word).partition(".")[0]


def _data_of(word: str, task: type[Task], given: str) -> str | None:
    path = Path(given).expanduser()
    named = [entry for entry in path.iterdir() if entry.name.partition(".")[0] == _stem(word)] if path.is_dir() else []
    if len(entries := [entry for entry in named if not is_task_file(entry.name)]) > 1:
        raise EvalkitError(f"{given} has both {entries[0].name} and {entries[1].name}. Keep one for {word}.")
    if entries:
        return str(entries[0])
    return None if task.has_data else given
