"""Loads a tokenizer and its chat template, without transformers wherever the model has a tokenizer.json."""

import base64
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from ..errors import EvalkitError, need
from ..load.threads import in_background
from ..plugin import Message
from . import hubs

_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_GUESS_SECONDS = 6  # the longest that a run waits for a tokenizer that the user did not ask for

# A byte-level vocabulary spells each byte as one visible character: its own, or else the next from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_MOVED = {byte: 256 + place for place, byte in enumerate(b for b in range(256) if b not in _VISIBLE)}
_FIRST_SPECIAL = ("<unk>", "<s>", "</s>", "[INST]", "[/INST]")  # files before version 7 do not list them


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text(encoding="utf-8-sig"))) if path.exists() else {}


def _config(folder: Path) -> dict[str, Any]:
    return _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    return {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _with_parsed_arguments(call: Any) -> Any:
    """Parse a tool call's JSON arguments, as servers do before rendering. Many templates raise on a string."""
    with suppress(ValueError, RecursionError, TypeError, KeyError):
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"] or "{}")}}
    return call


class ChatTemplate:
    """A model's Jinja chat template, rendered as its server would. It is untrusted code, so it runs in a sandbox.

    `for_tools` is used instead for prompts with tools, if the model has one.
    """

    def __init__(self, source: str, special_tokens: dict[str, str], for_tools: "ChatTemplate | None" = None) -> None:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        self._for_tools = for_tools
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = _to_json
        jinja.globals.update(special_tokens, raise_exception=_refuse, strftime_now=datetime.now().strftime)
        # `generation` only marks spans for training; a block that does nothing keeps the white space right.
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
        self._template = jinja.from_string(re.sub(r"(\{%-?\s*)endgeneration", r"\1endif", source))
        self._template.globals = dict(self._template.globals)  # copied on each use, and a ChainMap copies slowly
        # Templates of vision models may read content only as a list of parts.
        self._wants_parts = False
        try:
            self._wants_parts = "marker" not in self.render([Message("user", "marker")], tools=[])
        except EvalkitError:
            self._wants_parts = True

    @classmethod
    def find(cls, folder: Path) -> "ChatTemplate | None":
        """Return the template in a tokenizer's folder, if there is one."""
        config = _config(folder)
        source = _read_json(folder / "chat_template.json").get("chat_template") or config.get("chat_template")
        named: dict[str, Any]
        named = {item["name"]: item["template"] for item in source} if isinstance(source, list) else {"default": source}
        for name, file in _TEMPLATE_FILES.items():
            if (folder / file).exists():
                named[name] = (folder / file).read_text(encoding="utf-8")
        tokens = _special_tokens(config)
        for_tools = cls(named["tool_use"], tokens) if named.get("tool_use") else None
        return cls(named["default"], tokens, for_tools) if named.get("default") else None

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """Return the text of the prompt. Parts that are not text are left out."""
        if self._for_tools and variables.get("tools"):
            return self._for_tools.render(messages, **variables)
        plain = [
            {**m.fields, "role": m.role, "content": [{"type": "text", "text": m.text}] if self._wants_parts else m.text}
            for m in messages
        ]
        for message in plain:
            if isinstance(message.get("tool_calls"), list):
                message["tool_calls"] = list(map(_with_parsed_arguments, message["tool_calls"]))
        try:
            return self._template.render({"add_generation_prompt": True, **variables, "messages": plain})
        except Exception as error:
            raise EvalkitError(f"The tokenizer's chat template refuses a prompt: {error}") from error


class ModelTokenizer:
    """A model's tokenizer with its chat template, from the `tokenizers` library or else from transformers."""

    def __init__(self, name: str, path: Path, remote_code: bool = False) -> None:
        self.name = name
        file = path if path.is_file() else path / "tokenizer.json"
        if not file.exists():
            file = path / "tekken.json"
        self._fast = file.exists()
        try:
            self._backend = _load_fast(file) if self._fast else _load_slow(path, remote_code)
            self.template, self._special = ChatTemplate.find(file.parent), _special_tokens(_config(file.parent))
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

    @property
    def start_token(self) -> int | None:
        # GPT-2's files name no special tokens.
        texts = [self._special.get("bos_token"), "", self._special.get("eos_token"), "<|endoftext|>"]
        encoded = (self.encode(text, special_tokens=not text) for text in texts if text is not None)
        return next((ids[0] for ids in encoded if len(ids) == 1), None)

    def has(self, token: str) -> bool:
        """Return whether the vocabulary may hold a token. It is far quicker than encoding."""
        return not self._fast or self._backend.token_to_id(token) is not None

    def token(self, index: int) -> str | None:
        """Return the token with this id, as the vocabulary spells it."""
        if self._fast:
            return self._backend.id_to_token(index)  # type: ignore[no-any-return]
        token = self._backend.convert_ids_to_tokens(index) if index < len(self._backend) else None
        return token if isinstance(token, str) else None


def _load_fast(file: Path) -> Any:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # a thread pool would crowd the workers
    import tokenizers

    loaded: Any
    if file.name == "tekken.json":
        loaded = tokenizers.Tokenizer.from_str(json.dumps(_from_tekken(file)))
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


def load(name: str, source: str | None = None, remote_code: bool = False) -> ModelTokenizer:
    """Load the tokenizer that `--tokenizer-path` names."""
    path = Path(name).expanduser()
    if not path.exists():
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise EvalkitError(f"--tokenizer-path {name}: there is no such folder.")
        cached = hubs.cached_tokenizer(name) if source != "modelscope" else None
        path = cached or hubs.tokenizer_folder(name, source, remote_code)
    return ModelTokenizer(name, path, remote_code)


def guess(model: str, source: str | None, remote_code: bool, download: bool = True) -> ModelTokenizer | None:
    """Find a tokenizer from the model's name. Only a name of the form OWNER/NAME is looked up on a hub."""
    path = Path(model) if os.path.isdir(model) else hubs.cached_tokenizer(model)
    if path is None and download and source != "local" and re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        fetching = in_background(lambda: hubs.tokenizer_folder(model, source, remote_code), "download")
        with suppress(EvalkitError, TimeoutError):
            path = fetching.result(_GUESS_SECONDS)
    try:
        return ModelTokenizer(model, path, remote_code) if path else None
    except EvalkitError:
        return None


def _from_tekken(file: Path) -> dict[str, Any]:
    """Convert Mistral's tekken.json, which is the only tokenizer file of some of its models, to a tokenizer.json."""
    tekken = json.loads(file.read_text(encoding="utf-8"))
    config = tekken["config"]
    reserved = config["default_num_special_tokens"]
    named = {item["rank"]: item["token_str"] for item in tekken.get("special_tokens") or ()}
    named = named or dict(enumerate(_FIRST_SPECIAL))
    special = {named.get(rank, f"<SPECIAL_{rank}>"): rank for rank in range(reserved)}
    ids = {
        base64.b64decode(item["token_bytes"]).decode("latin-1").translate(_MOVED): item["rank"] + reserved
        for item in tekken["vocab"][: config["default_vocab_size"] - reserved]
    }
    # The file has only ranks. Any two tokens that concatenate to a third are a merge, with the rank of the third.
    merges = [
        (token[:cut], token[cut:])
        for token in ids
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": config["pattern"]}, "behavior": "Isolated", "invert": False}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    text = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "version": "1.0",
        "added_tokens": [{"id": rank, "content": token, **flags} for token, rank in special.items()],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": text,
            "pair": [*text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [special["<s>"]], "tokens": ["<s>"]}},
        },
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": special | ids, "merges": merges, "ignore_merges": True},
    }
