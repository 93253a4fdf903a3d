"""Downloads from Hugging Face and ModelScope, through their own clients."""

import logging
import os
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from ..errors import EvalkitError, need
from ..files.folders import names_under

T = TypeVar("T")
_REQUIRED_FILES = ["tokenizer.json", "tokenizer_config.json"]
_TOKENIZER_FILES = [*_REQUIRED_FILES, "special_tokens_map.json", "chat_template.*", "additional_chat_templates/*"]
_VOCABULARY_FILES = ["*.model", "*.tiktoken", "vocab.*", "merges.txt", "added_tokens.json", "tekken.json"]
_HUB_NAMES = {"huggingface": "Hugging Face", "modelscope": "ModelScope"}


def _sources(source: str | None) -> list[str]:
    os.environ.setdefault("MODELSCOPE_LOG_LEVEL", "ERROR")  # or its client logs every listing
    if source == "modelscope":
        need("modelscope_hub", "modelscope")
    if source:
        return [] if source == "local" else [source]
    return ["huggingface", "modelscope"] if find_spec("modelscope_hub") else ["huggingface"]


def _reason(error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError):
        return "it is gated, so accept its terms on its page there, and set HF_TOKEN to a token of that account"
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160]


def _from_first_hub(source: str | None, what: str, fix: str, download: Callable[[str], T]) -> T:
    failures = []
    for hub in _sources(source):
        try:
            return download(hub)
        except Exception as error:
            failures.append(f"{_HUB_NAMES[hub]}: {_reason(error)}")
    raise EvalkitError(f"Cannot download {what} ({'; '.join(failures) or '--data-source is local'}).\n{fix}")


def _matching(names: Sequence[str], patterns: Sequence[str], where: object) -> list[str]:
    for pattern in patterns:
        if matches := sorted(name for name in names if fnmatchcase(name, pattern)):
            return matches
    some = ", ".join(sorted(names)[:8]) or "nothing"
    raise EvalkitError(f"{where} has no file like {patterns[0]}. It holds {some}.\nName the file with --dataset-path.")


class LocalFiles:
    """The `Files` of `--dataset-path`. If that is a single file, it matches every pattern."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_folder = path, path.is_dir()

    def find(self, *patterns: str) -> list[str]:
        return _matching(names_under(self._path), patterns, self._path) if self._is_folder else [self._path.name]

    def get(self, name: str) -> Path:
        return (self._path if self._is_folder else self._path.parent) / name


class HubFiles:
    """The `Files` of a dataset on the first hub that has it. Each is fetched on demand, and added to `downloaded`."""

    _FIX = "Give a local copy with --dataset-path, or try another --data-source."

    def __init__(self, huggingface: str, modelscope: str, source: str | None, downloaded: set[Path]) -> None:
        self._ids, self._downloaded = {"huggingface": huggingface, "modelscope": modelscope}, downloaded
        self._hub, self._names = _from_first_hub(source, f"the dataset {huggingface}", self._FIX, self._list)
        self._paths: dict[str, Path] = {}

    def _list(self, hub: str) -> tuple[str, list[str]]:
        if hub == "modelscope":
            listed = need("modelscope_hub", "modelscope").HubApi().list_repo_files(self._ids[hub], "dataset")
            return hub, [file.path for file in listed if not file.is_dir]
        import huggingface_hub

        try:
            return hub, huggingface_hub.list_repo_files(self._ids[hub], repo_type="dataset")
        except Exception as error:
            try:  # without a network, what was downloaded before will do
                cached = huggingface_hub.snapshot_download(self._ids[hub], repo_type="dataset", local_files_only=True)
            except Exception:
                raise error from None
            return hub, names_under(Path(str(cached)))

    def find(self, *patterns: str) -> list[str]:
        return _matching(self._names, patterns, self._ids[self._hub])

    def get(self, name: str) -> Path:
        def download(hub: str) -> Path:
            if hub == "modelscope":
                return Path(need("modelscope_hub.compat", "modelscope").dataset_file_download(self._ids[hub], name))
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(self._ids[hub], name, repo_type="dataset"))

        if name not in self._paths:
            self._paths[name] = _from_first_hub(self._hub, f"{name} of {self._ids[self._hub]}", self._FIX, download)
            self._downloaded.add(self._paths[name])
        return self._paths[name]


def cached_tokenizer(name: str) -> Path | None:
    """Return a tokenizer's folder in Hugging Face's cache, if it has been downloaded completely."""
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = [try_to_load_from_cache(name, file) for file in _REQUIRED_FILES]
    except ValueError:  # not a name that the hub could have
        return None
    return Path(cached[0]).parent if isinstance(cached[0], str) and cached[1] is not None else None


def tokenizer_folder(name: str, source: str | None, remote_code: bool) -> Path:
    """Download a tokenizer from the first hub that has it, and return its folder."""

    def snapshot(hub: str, patterns: Sequence[str]) -> Path:
        if hub == "modelscope":
            return Path(need("modelscope_hub.compat", "modelscope").snapshot_download(name, allow_patterns=patterns))
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        disable_progress_bars()
        return Path(str(snapshot_download(name, allow_patterns=list(patterns))))

    def download(hub: str) -> Path:
        folder = snapshot(hub, _TOKENIZER_FILES)
        if (folder / "tokenizer.json").exists():
            return folder
        return snapshot(hub, ["config.json", *_VOCABULARY_FILES, *(["*.py"] if remote_code else [])])

    fix = "--tokenizer-path takes a folder, or a model's name on Hugging Face or ModelScope."
    return _from_first_hub(None if source == "local" else source, f"the tokenizer {name}", fix, download)
