"""Tests use the pretrained model where its text or its pace matters, and else a toy with the same tokenizer."""

import pytest

from tests.support import real_servers


@pytest.fixture(scope="session")
def gguf(smol_model, tmp_path_factory):
    from tests.support.to_gguf import convert

    convert(smol_model, model := tmp_path_factory.mktemp("gguf") / "smol.gguf")
    return model


@pytest.fixture(scope="session")
def toy_gguf(smol, tmp_path_factory):
    from tests.support.to_gguf import convert, write_toy

    write_toy(smol, folder := tmp_path_factory.mktemp("toy"))
    convert(folder, folder / "toy.gguf")
    return folder / "toy.gguf"


@pytest.fixture(scope="session")
def llama(gguf):
    with real_servers.llama_cpp(gguf) as url:
        yield url


@pytest.fixture(scope="session")
def toy_llama(toy_gguf):
    with real_servers.llama_cpp(toy_gguf) as url:
        yield url
