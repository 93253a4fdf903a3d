import pytest

from tests.support.processes import stored
from tests.support.replies import with_ids
from tests.support.scripted import STOP, Reply, text, usage

HELLO, WORLD = 15496, 995  # "Hello" and " world" to gpt2


@pytest.mark.parametrize(
    ("steps", "tokenizer", "ignored"),
    [
        ([with_ids("Hello", [HELLO])], False, 0),
        ([with_ids("Hello", [HELLO]), with_ids("!", [0])], False, 1),
        ([text("Hello"), text(" worldHello")], True, 0),
        ([text("Hello"), text(" there")], True, 1),
        ([*map(text, "abcd"), usage(4)], False, 1),
        ([*map(text, "abab"), usage(4)], False, None),
    ],
)
def test_an_ignored_mask_is_noticed(perf, serve, gpt2, steps, tokenizer, ignored):
    server = serve(Reply([*steps, STOP]))
    (run,) = perf(server, number=1, allowed_token_ids=[HELLO, WORLD], tokenizer_path=gpt2 if tokenizer else None)
    assert server.seen[0].body["allowed_token_ids"] == [HELLO, WORLD]
    assert stored()[0]["mask_ignored"] == ignored
    assert run.warns("mask_ignored") == bool(ignored)
