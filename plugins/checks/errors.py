"""The check of bad requests."""

from evalkit.plugin import Check, Endpoint, Finding, Observed, Turn

from .replies import rate_limited


class Errors(Check):
    """A bad request gets a 4xx, and the server stays up."""

    order = 70

    def run(self, server: Endpoint) -> Finding:
        replies = {
            "without messages": server.ask(Turn("Hello", 1, fields={"messages": None}), stream=False),
            "whose messages are a number": server.ask(Turn("Hello", 1, fields={"messages": 7}), stream=False),
            "whose message is a number": server.ask(Turn("Hello", 1, fields={"messages": [7]}), stream=False),
        }
        # No client library sends this, so it need only be turned away. llama.cpp does so with a 500.
        garbled = server.send_bytes(b'{"messages": [')
        after = server.ask(Turn("Hello", 1), stream=False)
        if after.error is not None and not rate_limited(after):
            return Finding("fail", f"After some bad requests, a good one failed: {after.error[:200]}")
        for what, reply in replies.items():
            if not (reply.refused or rate_limited(reply)):
                return Finding("fail", f"A request {what} got {_status(reply)}, not a 4xx.")
        if (garbled.http_status or 0) < 400:
            return Finding("fail", f"A request that is not JSON got {_status(garbled)}.")
        if finding := rate_limited(*replies.values(), garbled, after):
            return finding
        statuses = ", ".join(str(reply.http_status) for reply in replies.values())
        return Finding(
            "pass", f"Bad requests got {statuses}, broken JSON {garbled.http_status}, and a good one its reply."
        )


def _status(reply: Observed) -> str:
    return f"the status {reply.http_status}" if reply.http_status else "no reply"
