import os
from contextlib import ExitStack
from dataclasses import replace

import pytest

from tests.support.hosting import hosted

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Makes a randomly initialised model with a token for each byte, and so needs no download."""
    import tokenizers
    import torch
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate([*alphabet, "<end>"])}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)

    def make(kind="llama", jittered=False, **changes):
        usual = {"vocab_size": 257, "num_key_value_heads": 2, "max_position_embeddings": 2048, "initializer_range": 0.2}
        ids = {"eos_token_id": 256, "bos_token_id": None, "pad_token_id": None}
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES | usual | ids | changes)
        folder = tmp_path_factory.mktemp(kind)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            if jittered and parameter.dim() == 1:  # norms and biases start as ones and zeros, which hide a mix-up
                parameter.data += 0.3 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def folder(tiny):
    return tiny()


@pytest.fixture(scope="session")
def engine(folder):
    from evalkit_server import Engine

    with Engine(folder, device="cpu", slots=8, prefill_chunk=16) as engine:
        yield engine


@pytest.fixture
def running_ahead(monkeypatch):
    """Makes each step seem to be still running when the next is planned, as it is on a GPU."""
    from evalkit_server.engine.transfers import Download

    monkeypatch.setattr(Download, "has_arrived", False)


@pytest.fixture
def quick_interpreter(monkeypatch):
    """Spares Triton's interpreter half of its work, none of which changes a result."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.runtime import interpreter

    # It computes whether each integer overflows, and outside its debug mode drops the answer.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    # It patches the whole language anew whenever a kernel calls a function such as `tl.sum`. Once is enough.
    call, called = interpreter.InterpretedFunction.__call__, set()

    def patching_once(function, *given, **named):
        if function in called:
            return function.rewrite()(*given, **named)
        called.add(function)
        return call(function, *given, **named)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", patching_once)


@pytest.fixture
def host():
    """Serves a backend as "m" from this process, and returns the official client for it."""
    import openai

    with ExitStack() as stack:

        def start(backend, api_key=None):
            url = stack.enter_context(hosted(backend, api_key))
            plain = openai.DefaultHttpxClient(verify=False)  # there is no TLS, and reading the authorities is slow
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=plain)
            return stack.enter_context(client)

        yield start


@pytest.fixture
def client(host, engine):
    return host(engine)


@pytest.fixture
def say(engine, monkeypatch):
    """Makes the model write a text and end, by lifting those tokens' logits."""
    from evalkit_server.engine import sampler

    sample = sampler.sample

    def script(text):
        ids = [*engine.encode(text), 256]

        def lifted(logits, batch):
            for row, sequence in enumerate(batch):
                logits[row, ids[min(sequence.length, len(ids) - 1)]] += 1000
            return sample(logits, batch)

        monkeypatch.setattr(sampler, "sample", lifted)

    return script
