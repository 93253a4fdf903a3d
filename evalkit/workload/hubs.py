"""Downloads from Hugging Face and ModelScope, through their own clients."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from importlib.util import find_spec
from pathlib import Path

from ..errors import EvalkitError, need
from ..plugin import HubFile

_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.*"]
_SLOW_TOKENIZER_FILES = ["config.json", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "added_tokens.json"]
_HUB_NAMES = {"huggingface": "Hugging Face", "modelscope": "ModelScope"}


def _sources(source: str | None) -> list[str]:
    if source == "modelscope":
        need("modelscope_hub", "modelscope")
    if source:
        return [] if source == "local" else [source]
    return ["huggingface", "modelscope"] if find_spec("modelscope_hub") else ["huggingface"]


def _first(source: str | None, what: str, cure: str, download: Callable[[str], Path]) -> Path:
    failures = []
    for hub in _sources(source):
        try:
            return download(hub)
        except Exception as error:
            reason = (str(error).strip() or type(error).__name__).splitlines()[0][:160]
            failures.append(f"{_HUB_NAMES[hub]}: {reason}")
    raise EvalkitError(f"Cannot download {what} ({'; '.join(failures) or '--data-source is local'}).\n{cure}")


def dataset_file(file: HubFile, source: str | None) -> Path:
    def download(hub: str) -> Path:
        if hub == "modelscope":
            return Path(need("modelscope_hub.compat", "modelscope").dataset_file_download(file.modelscope, file.file))
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(file.huggingface, file.file, repo_type="dataset"))

    cure = "Give a local copy with --dataset-path, or try another --data-source."
    return _first(source, f"{file.file} of {file.huggingface}", cure, download)


def cached_tokenizer(name: str) -> Path | None:
    """The folder in Hugging Face's cache, if all of the tokenizer is surely there."""
    from huggingface_hub import try_to_load_from_cache

    try:
        found = [try_to_load_from_cache(name, file) for file in _TOKENIZER_FILES[:2]]
    except ValueError:  # not a name that the hub could have
        return None
    return Path(found[0]).parent if isinstance(found[0], str) and found[1] is not None else None


def tokenizer_folder(name: str, source: str | None, remote_code: bool) -> Path:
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
        return snapshot(hub, _SLOW_TOKENIZER_FILES + ["*.py"] * remote_code)

    cure = "--tokenizer-path takes a folder, or a model's name on Hugging Face or ModelScope."
    return _first(None if source == "local" else source, f"the tokenizer {name}", cure, download)


def tokenizer_folder_quickly(name: str, source: str | None, remote_code: bool, seconds: float) -> Path | None:
    """For a guess from the model's name, which is worth no long wait and no error."""
    result: Future[Path | None] = Future()

    def run() -> None:
        try:
            result.set_result(tokenizer_folder(name, source, remote_code))
        except EvalkitError:
            result.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    try:
        return result.result(seconds)
    except TimeoutError:
        return None
