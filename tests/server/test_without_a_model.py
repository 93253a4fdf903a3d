"""What the server does before it has a model, or apart from one."""

import openai
import pytest

from evalkit_server.reply_parser import ReplyParser
from tests.support.processes import is_healthy, run


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give --model"),
        (["--model", "m", "--gap-ms", 1], "goes with --simulate"),
        (["--simulate", "--slots", 0], "must be"),
    ],
)
def test_bad_flags(words, message):
    assert message in run("serve", *words, status=2).stderr


def test_a_port_that_is_taken(server):
    done = run("serve", "--simulate", "--port", server.server_port, status=2, apart=True)
    assert "Choose another --port" in done.stderr


def test_health_waits_for_the_model(host):
    with pytest.raises(openai.InternalServerError, match="still loading"):
        (client := host(None)).models.list()
    assert not is_healthy(str(client.base_url).removesuffix("/v1/"))


def test_a_template_that_has_opened_the_thinking():
    parsed = ReplyParser(None, thinking=True).feed("hm</think> Yes", last=True)
    assert parsed.reasoning == "hm"
    assert parsed.content == "Yes"
