"""Loads a tokenizer, without transformers wherever the model has a tokenizer.json."""

import json
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import EvalkitError, need
from . import hubs, tekken
from .chat_template import ChatTemplate

_GUESS_SECONDS = 6


class Tokenizer:
    def __init__(self, name: str, path: Path, remote_code: bool = False) -> None:
        self.name = name
        file = path if path.is_file() else path / "tokenizer.json"
        if not file.exists():
            file = path / "tekken.json"
        self._fast = file.exists()
        try:
            self._backend = _load_fast(file) if self._fast else _load_slow(path, remote_code)
            self.template = ChatTemplate.find(file.parent)
        except EvalkitError:
            raise
        except Exception as error:
            raise EvalkitError(
                f"The tokenizer {name} cannot be loaded: {str(error).strip().partition(chr(10))[0][:200]}\n"
                "Give --tokenizer-path a folder with tokenizer.json; one with its own code needs --trust-remote-code."
            ) from error

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        if not self._fast:
            return list(self._backend.encode(text, add_special_tokens=special_tokens))
        # The batch methods release the GIL, and the others do not.
        encode = getattr(self._backend, "encode_batch_fast", None) or self._backend.encode_batch
        ids: list[int] = encode([text], add_special_tokens=special_tokens)[0].ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def has(self, token: str) -> bool:
        """Whether the vocabulary may hold it. Far quicker than encoding."""
        return not self._fast or self._backend.token_to_id(token) is not None

    def token(self, index: int) -> str | None:
        """The token with this id, as the vocabulary spells it."""
        if self._fast:
            return self._backend.id_to_token(index)  # type: ignore[no-any-return]
        token = self._backend.convert_ids_to_tokens(index) if index < len(self._backend) else None
        return token if isinstance(token, str) else None


def _load_fast(file: Path) -> Any:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # a thread pool would crowd the workers
    import tokenizers

    loaded: Any
    if file.name == "tekken.json":
        with tempfile.NamedTemporaryFile("w") as converted:
            json.dump(tekken.converted(file), converted)
            converted.flush()
            loaded = tokenizers.Tokenizer.from_file(converted.name)
    else:
        loaded = tokenizers.Tokenizer.from_file(str(file))
    # A file may ask for padding or truncation, which would falsify every count.
    if hasattr(loaded, "compile"):  # tokenizers 1.0 and later
        loaded.padding = loaded.truncation = None
        return loaded.compile()
    loaded.no_padding()
    loaded.no_truncation()
    return loaded


def _load_slow(folder: Path, remote_code: bool) -> Any:
    if not any((folder / name).exists() for name in ("tokenizer_config.json", "config.json")):
        raise FileNotFoundError("it has no tokenizer.json, tekken.json or tokenizer_config.json")
    auto = need("transformers", "server").AutoTokenizer
    return auto.from_pretrained(folder, trust_remote_code=remote_code, local_files_only=True)


def load(name: str, source: str | None = None, remote_code: bool = False) -> Tokenizer:
    """Loads the tokenizer that `--tokenizer-path` names."""
    path = Path(name).expanduser()
    if not path.exists():
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise EvalkitError(f"--tokenizer-path {name}: there is no such folder.")
        cached = hubs.cached_tokenizer(name) if source != "modelscope" else None
        path = cached or hubs.tokenizer_folder(name, source, remote_code)
    return Tokenizer(name, path, remote_code)


def guess(model: str, source: str | None, remote_code: bool, download: bool = True) -> Tokenizer | None:
    """Finds a tokenizer from the model's name. Only a name of the form OWNER/NAME is looked up on a hub."""
    path = Path(model) if os.path.isdir(model) else hubs.cached_tokenizer(model)
    if path is None and download and source != "local" and re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        path = hubs.tokenizer_folder_quickly(model, source, remote_code, _GUESS_SECONDS)
    try:
        return Tokenizer(model, path, remote_code) if path else None
    except EvalkitError:
        return None
