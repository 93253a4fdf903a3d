"""What `mmmu` and `chartqa` send of a user's own rows."""

import pytest

import evalkit
from tests.support.scripted import DONE, STOP, Reply, text, usage
from tests.support.sources import data_url, picture, write_rows


@pytest.mark.parametrize("task", ["mmmu", "chartqa"])
def test_a_rows_system_prompt_is_sent(serve, task):
    server = serve(lambda seen: Reply([text("red"), STOP, usage(1, len(str(seen.body["messages"]))), DONE]))
    row = {"system": "Be brief.", "question": "Which colour?", "image": data_url(picture("red")), "answer": "red"}
    evalkit.evaluate(url=server.url, task=task, dataset_path=write_rows([row]), quiet=True)
    assert server.seen[-1].body["messages"][0] == {"role": "system", "content": "Be brief."}
