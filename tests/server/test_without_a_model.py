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
        (["org/s3cret"], "type `evalkit serve --model NAME`"),
        (["--model", "m", "s3cret"], "1 of the words belong to no flag"),
        (["--simulate", "--api_key", "s3cret"], "no flag --api_key."),
        (["--simulate", "--api_key=s3cret"], "no flag --api_key."),
        (["--simulate", "-ks3cret"], "no flag -k."),
        (["--simulate", "--api-key s3cret"], "give --api-key and its value as two arguments."),
        (["--simulate", "--api_key:s3cret"], "no flag --api_key."),
    ],
)
def test_bad_flags_get_a_cure_that_quotes_no_possible_key(words, message):
    said = run("serve", *words, status=2).stderr
    assert message in said
    assert "s3cret" not in said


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
