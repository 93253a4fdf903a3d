"""From chat messages, tools and images to a prompt."""

import hashlib
import io
import json
import threading
from typing import Any

import PIL.Image
import torch

from ..generation import Prompt, RequestError
from ..reply_parser import call_text
from .loading import Loaded

_MAX_PIXELS = 8192 * 8192
_IMAGE_FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP"]  # some of Pillow's others run outside programs
_TOOLS_NOTE = """You can call these functions:
{tools}
To call one, reply with its name and arguments in this form:
{example}"""


def _image(data: bytes) -> PIL.Image.Image:
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
        if image.width * image.height <= _MAX_PIXELS:
            return image.convert("RGB")
    except Exception:
        raise RequestError(f"An image cannot be read as {', '.join(_IMAGE_FORMATS)}.", param="messages") from None
    raise RequestError(f"An image is over the limit of {_MAX_PIXELS:,} pixels.", param="messages")


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _tools_as_text(messages: list[dict[str, Any]], tools: list[Any]) -> list[dict[str, Any]]:
    """Write tools and their calls into the messages, for a template that would silently drop them."""
    plain = []
    for message in messages:
        calls = [_text(call_text(**call["function"])) for call in message.get("tool_calls", ())]
        parts = [part for part in message["content"] if part.get("text") != "" or not calls] + calls
        if message["role"] == "tool":
            plain.append({"role": "user", "content": [_text("<tool_response>"), *parts, _text("</tool_response>")]})
        else:
            plain.append({"role": message["role"], "content": parts})
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        note = _text(_TOOLS_NOTE.format(tools=listed, example=call_text("function_name", {"parameter": "value"})))
        system_parts = plain.pop(0)["content"] if plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": [*system_parts, note]})
    return plain


class ChatPrompts:
    """Makes prompts from messages, with a model's chat template and its image processor."""

    def __init__(self, loaded: Loaded, processor_args: dict[str, Any], embed_images: bool) -> None:
        self._model, self._tokenizer, self._processor = loaded.model, loaded.tokenizer, loaded.processor
        self._processor_args, self._embed_images = processor_args, embed_images
        self._renderer = self._processor if getattr(self._processor, "chat_template", None) else self._tokenizer
        self._template = str(self._renderer.chat_template or "")
        llama = "<|start_header_id|>" in self._template and "tools" in self._template
        self.tool_format = "llama3_json" if llama and "<tool_call>" not in self._template else "hermes"
        self._one_image_request = threading.Lock()  # encoding images takes much memory

    def make(
        self, messages: list[dict[str, Any]], tools: list[Any], opening: str, variables: dict[str, Any], context: int
    ) -> Prompt:
        images = [_image(part.pop("data")) for m in messages for part in m["content"] if part["type"] == "image"]
        if images and not hasattr(self._processor, "image_processor"):
            raise RequestError("This model takes no images.", param="messages")
        text = self._render(messages, tools, variables)
        if opening and text.rstrip().endswith("<think>"):  # a forced call comes after the thinking, not inside it
            text += "\n</think>\n\n"
        text += opening
        thinking = text.rstrip().endswith("<think>")
        if not images:
            return Prompt(self._tokenizer.encode(text, add_special_tokens=not self._template), thinking)
        with self._one_image_request, torch.inference_mode():
            try:
                inputs = self._processor(
                    text=[text], images=[images], add_special_tokens=False, return_tensors="pt", **self._processor_args
                )
            except Exception as error:
                raise RequestError(f"The images cannot be prepared: {error}", param="messages") from None
            ids = inputs["input_ids"][0].tolist()
            if len(ids) >= context:
                return Prompt(ids)  # it will be refused, so the images need no encoding
            pixels = [inputs[name][0] for name in ("pixel_values", "pixel_attention_mask") if name in inputs]
            inputs = dict(inputs.to(self._model.device, dtype=self._model.dtype))
            if self._embed_images:
                embeddings = self._embed(inputs)
                return Prompt(ids, thinking, embeddings=embeddings, images=self._digests(ids, pixels))
            return Prompt(ids, thinking, inputs=inputs)

    def _render(self, messages: list[dict[str, Any]], tools: list[Any], variables: dict[str, Any]) -> str:
        if "tools" not in self._template:
            messages, tools = _tools_as_text(messages, tools), []
        if self._renderer is self._tokenizer:
            messages = [m | {"content": "\n".join(part.get("text", "") for part in m["content"])} for m in messages]
        if not self._template:
            return "\n".join(message["content"] for message in messages)
        # Only a template's variables may come from a request: not another template, nor options of the call.
        if any(not isinstance(v, bool | int | float | str) or "template" in k for k, v in variables.items()):
            raise RequestError("chat_template_kwargs takes only plain variables.", param="chat_template_kwargs")
        try:
            return str(
                self._renderer.apply_chat_template(
                    messages, tools=tools or None, tokenize=False, **{"add_generation_prompt": True} | variables
                )
            )
        except Exception as error:
            raise RequestError(f"The chat template refuses these messages: {error}", param="messages") from None

    def _embed(self, inputs: dict[str, Any]) -> torch.Tensor:
        """Return a prompt's embeddings. This runs outside the engine's thread, so that streams keep flowing."""
        model, ids = self._model, inputs["input_ids"][0]
        features = model.get_image_features(inputs["pixel_values"], inputs.get("pixel_attention_mask")).pooler_output
        features = torch.cat(list(features)).reshape(-1, features[0].shape[-1])
        embeddings: torch.Tensor = model.get_input_embeddings()(ids)
        if int((places := ids == model.config.image_token_id).sum()) != len(features):
            raise RequestError("The text holds the model's own image token.", param="messages")
        embeddings[places] = features.to(embeddings.dtype)
        return embeddings

    def _digests(self, ids: list[int], pixels: list[torch.Tensor]) -> dict[int, bytes]:
        """Return for each image token a digest of the tile that it came from. All tiles give equally many tokens."""
        positions = [position for position, token in enumerate(ids) if token == self._model.config.image_token_id]
        tiles = [
            hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tile)).digest()
            for tile in zip(*pixels, strict=True)
        ]
        return {position: tiles[index * len(tiles) // len(positions)] for index, position in enumerate(positions)}
