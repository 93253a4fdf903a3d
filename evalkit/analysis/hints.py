"""The cure that fits a server's complaint, for the probe and for a run's failures alike."""

import re

QUOTA_CURE = "The account's quota or credit is spent. Add to it, or wait until it is renewed."
_CURES = {
    r"HTTP request was sent to HTTPS port|HTTP request to an HTTPS server|plain HTTP to an SSL": (
        "That port speaks TLS. Begin the URL with https://."
    ),
    r"WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE": "That port does not speak TLS. Begin the URL with http://.",
    r"return_token_ids": "The server gives no token ids here. Leave out --return-token-ids, or add --no-stream.",
    r"(allowed|stop)_token_ids|out.of.vocab|invalid token ids?\b": (
        "Check the ids of --allowed-token-ids and --stop-token-ids, and that --tokenizer-path is the server's own."
    ),
    r"unmarshal array .*prompt": "The server takes no token ids as a prompt. Leave out --tokenize-prompt.",
    r"context.(length|size|window)|maximum (model|context) length|max_model_len|(prompt|input) is too long": (
        "The prompt and the output cap do not fit the server's context. Shorten the prompts, lower --max-tokens, "
        "or give the server a longer context."
    ),
    r"tool.choice.*(enable-auto|tool-call-parser)": "Start the server with a tool parser, as its message says.",
    r"tool_choice": "Give --tools with a tool_choice, or take it out of --extra-args.",
    r"not support tools|tools? (is |are )?not supported": "Use a model that takes tools, or send none.",
    r"(^|[ `'\"(])n[`'\"]?( must| is not| >|\))|only one (completion )?choice": (
        "The server gives only one choice. Leave out --n-choices."
    ),
}
_CURES_BY_STATUS = {
    429: "The server limits the rate. Lower the load, or raise the limit.",
    504: "A proxy gave up waiting for the server. Raise its timeout, such as nginx's proxy_read_timeout.",
}


def cure_for(complaint: str, status: int | None) -> str | None:
    """Return the advice that fits a failure's words, or else its HTTP status."""
    if status is None and "CERTIFICATE_VERIFY_FAILED" in complaint:  # with a status, a gateway quotes its own failure
        return "Give its authority with --ca-cert, or skip the check with --insecure."
    by_words = (cure for signs, cure in _CURES.items() if re.search(signs, complaint, re.IGNORECASE))
    return next(by_words, _CURES_BY_STATUS.get(status or 0))
