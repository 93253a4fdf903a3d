"""Renders a model's chat template as its server would. Templates are untrusted code, so they run in a sandbox."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from ..errors import EvalkitError
from ..plugin import Message

_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text(encoding="utf-8-sig"))) if path.exists() else {}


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
    """A Jinja chat template. `for_tools` is used instead for prompts with tools, if the model has one."""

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
        config = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
        source = _read_json(folder / "chat_template.json").get("chat_template") or config.get("chat_template")
        named: dict[str, Any]
        named = {item["name"]: item["template"] for item in source} if isinstance(source, list) else {"default": source}
        for name, file in _FILES.items():
            if (folder / file).exists():
                named[name] = (folder / file).read_text(encoding="utf-8")
        tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        for_tools = cls(named["tool_use"], tokens) if named.get("tool_use") else None
        return cls(named["default"], tokens, for_tools) if named.get("default") else None

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """The text of the prompt. Parts that are not text are left out."""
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
