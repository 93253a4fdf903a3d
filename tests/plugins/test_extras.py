"""The cure that a message gives for a missing extra."""

import configparser

import pytest

from evalkit import EvalkitError
from evalkit_plugins.extras import require
from tests.support.processes import ROOT


def test_the_cure_works_from_a_git_url_and_in_a_clone():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    with pytest.raises(EvalkitError) as raised:
        require("absent", "wandb")
    message = str(raised.value)
    assert f'"{setup["metadata"]["name"]}[wandb] @ git+URL"' in message
    assert 'pip install ".[wandb]"' in message
    assert "evalkit[" not in message, "that is another project on PyPI"
