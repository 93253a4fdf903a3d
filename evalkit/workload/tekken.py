"""Converts Mistral's tekken.json, which is the only tokenizer file of some of its models, to a tokenizer.json."""

import base64
import json
from pathlib import Path
from typing import Any

# A byte-level vocabulary spells each byte as one visible character: its own, or else the next from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_MOVED = {byte: 256 + place for place, byte in enumerate(b for b in range(256) if b not in _VISIBLE)}
_FIRST_SPECIAL = ("<unk>", "<s>", "</s>", "[INST]", "[/INST]")  # files before version 7 do not list them


def converted(file: Path) -> dict[str, Any]:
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
