"""Fields that other servers honour and this one does not. None is ignored in silence."""

import logging
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from ..generation import RequestError

log = logging.getLogger("evalkit_server")

# These would change the result, unless they have the value given here.
_NEUTRAL: dict[str, Any] = {
    "add_special_tokens": False,
    "bad_words": [],
    "best_of": 1,
    "cache_prompt": True,
    "documents": [],
    "dry_multiplier": 0,
    "dynatemp_range": 0,
    "echo": False,
    "embed_dtype": "float32",
    "endianness": "native",
    "function_call": "none",
    "functions": [],
    "include_reasoning": True,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "logprob_token_ids": [],
    "media_io_kwargs": {},
    "mirostat": 0,
    "mm_processor_kwargs": {},
    "modalities": ["text"],
    "n_cmpl": 1,
    "no_repeat_ngram_size": 0,
    "no_stop_trim": False,
    "num_beams": 1,
    "repeat_penalty": 1,
    "return_token_offsets": False,
    "return_prompt_text": False,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "stream_interval": 1,
    "suffix": "",
    "tools": [],
    "top_logprobs": 0,
    "top_n_sigma": -1,
    "typical_p": 1,
    "use_beam_search": False,
    "verbosity": "medium",
    "xtc_probability": 0,
}
_NEVER_NEUTRAL_NAMES = """
    audio chat_template custom_logit_processor dimensions ebnf grammar guided_choice guided_grammar guided_json
    guided_regex json_schema logits_processors lora lora_path max_new_tokens min_new_tokens n_predict n_probs normalize
    prompt_embeds regex repeat_last_n repetition_detection samplers stop_regex structural_tag structured_outputs
    thinking_token_budget truncate_prompt_tokens use_activation watermarking web_search_options
"""
_HARMLESS_NAMES = """
    metadata model prediction priority prompt_cache_key request_id safety_identifier service_tier session_id store user
"""
_NEVER_NEUTRAL, _HARMLESS = set(_NEVER_NEUTRAL_NAMES.split()), set(_HARMLESS_NAMES.split())


def refuse_unsupported(body: dict[str, Any], honoured: Collection[str]) -> None:
    """Raise a RequestError for a field that would change the result and is not `honoured`."""
    for name, value in body.items():
        if name in honoured or name in _HARMLESS:
            continue
        if name in _NEVER_NEUTRAL or (name in _NEUTRAL and value != _NEUTRAL[name]):
            raise RequestError(f"This route does not support {name}. Leave it out.", param=name)
        if name not in _NEUTRAL:
            _report_unknown(name[:100])


@lru_cache(256)
def _report_unknown(name: str) -> None:
    """Log an unknown field once. It is not refused, since clients and gateways add fields of their own."""
    log.warning("A request has the unknown field %r, which has no effect here.", name)
