"""An eval of sums, and replies for a scripted server to give to it."""

import random
import re
import string

import evalkit
from tests.support.scripted import DONE, Reply, event
from tests.support.sources import write_rows

_LETTERS = (string.ascii_lowercase * 10)[:256].encode()  # one for each byte


def sums(count):
    rows = [{"question": f"What is {n} + 1?", "answer": n + 1, "subset": ["even", "odd"][n % 2]} for n in range(count)]
    return write_rows(rows)


def asked(seen):
    """Return the number in a question, or -1 for the probe."""
    number = re.search(r"\d+", seen.prompt)
    return int(number[0]) if number else -1


def prose(count):
    """Return words that do not repeat, one for each token."""
    letters = random.randbytes(4 * count).translate(_LETTERS).decode()
    return [" " + letters[at : at + 4] for at in range(0, 4 * count, 4)]


def stream(deltas, wait=0.0, gap=0.0, end=None, tokens=None, **fields):
    """Return a reply with a chunk for each text or delta. Every chunk has the `fields`."""
    steps = []
    for delta in deltas:
        choice = {"delta": {"content": delta} if isinstance(delta, str) else delta}
        steps += [gap if steps else wait, event(fields | {"choices": [choice]})]
    usage = {"prompt_tokens": 0, "completion_tokens": tokens or len(deltas)}
    ending = {"choices": [{"delta": {}} | (end or {"finish_reason": "stop"})], "usage": usage}
    return Reply([*steps, event(fields | ending), DONE])


def right(seen):
    return stream([f"#### {asked(seen) + 1}"])


def evaluate(server, count=20, **options):
    usual = {"url": server.url, "task": "gsm8k", "dataset_path": sums(count), "no_test_connection": True, "quiet": True}
    return evalkit.evaluate(**usual | options)


def flags(server, count=20):
    return "eval", "--url", server.url, "--task", "gsm8k", "--dataset-path", sums(count), "--no-test-connection"
