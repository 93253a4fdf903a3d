"""Renders a model's chat template as its server would. It is other people's code, so in a sandbox."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from ..errors import EvalkitError
from ..plugin import Message


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text(encoding="utf-8-sig"))) if path.exists() else {}


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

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
            self._wants_parts = "marker" not in self.render([Message("user", "marker")])
        except EvalkitError:
            self._wants_parts = True

    @classmethod
    def find(cls, folder: Path) -> "ChatTemplate | None":
        config = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
        source = _read_json(folder / "chat_template.json").get("chat_template") or config.get("chat_template")
        if (file := folder / "chat_template.jinja").exists():
            source = file.read_text(encoding="utf-8")
        if isinstance(source, list):
            source = next((item["template"] for item in source if item["name"] == "default"), None)
        tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        return cls(source, tokens) if source else None

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """The text of the prompt. Parts that are not text are left out."""
        plain = [
            {**m.fields, "role": m.role, "content": [{"type": "text", "text": m.text}] if self._wants_parts else m.text}
            for m in messages
        ]
        try:
            return self._template.render({"add_generation_prompt": True, **variables, "messages": plain})
        except Exception as error:
            raise EvalkitError(f"The tokenizer's chat template refuses a prompt: {error}") from error
