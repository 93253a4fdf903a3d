"""Refuses a server that cannot do what a task needs, before any of its samples is sent."""

import io
import re

from ...errors import EvalkitError
from ...load.record import Record
from ...plugin import Image, Message, Turn
from ...redact import Redactor
from ...target.probe import Probe
from ...target.server import TargetServer
from .samples import SampleSet
from .workload import fault_in, require_tokenizer, scoring_turn

_TEXT = "Seven quiet engineers measured the latency of every server twice."
_ANY_TOKENS = range(40, 48)
_WHO_SCORES = (
    "That takes /v1/completions with token ids, `echo` and `logprobs`, as vLLM, SGLang and `evalkit serve` have it. "
    "Without that, `evalkit fidelity` shows whether a model has changed. For multiple choice, --no-likelihood asks for "
    "a written letter."
)
_CAP = 16  # reasoning models refuse one token


def require_scoring(target: TargetServer, probe: Probe, redactor: Redactor) -> None:
    """Refuse a server that cannot score a prompt. This needs no tokenizer, so nobody is sent for one in vain."""
    probe.find_model()
    probe.check(())
    if target.settings.no_test_connection:
        return
    record = target.try_out(turn := scoring_turn(_ANY_TOKENS))
    if fault := _complaint(record, redactor) or fault_in(record, turn):
        raise EvalkitError(f"{target.shown_urls(redactor)} cannot score a prompt: {fault}.\n{_WHO_SCORES}")


def require_abilities(target: TargetServer, sample_set: SampleSet, redactor: Redactor) -> None:
    """Refuse a server that has another tokenizer than these samples, or lacks what else they need."""
    task, inputs = sample_set.task, sample_set.inputs
    if task.scores_prompts:  # another model's ids would be scored without complaint, as gibberish
        record = target.try_out(scoring_turn(require_tokenizer(inputs.counter.tokenizer).encode(_TEXT)))
        read = "".join(token.token for token in record.prompt_logprobs[1:])
        letters = re.sub("[^A-Za-z]", "", read)  # servers spell a token's space in several ways
        if record.failure or not re.sub("[^A-Za-z]", "", _TEXT).endswith(letters):
            evidence = _complaint(record, redactor) or f"it reads the ids of {_TEXT!r} as {read[:80]!r}"
            raise EvalkitError(f"The server has another tokenizer: {evidence}. Give its own as --tokenizer-path.")
    elif task.top_logprobs and not target.try_out(Turn(_TEXT, _CAP, top_logprobs=task.top_logprobs)).logprobs:
        raise EvalkitError(
            f"{target.shown_urls(redactor)} does not give log probabilities with {task.top_logprobs} alternatives, "
            f"which the task {inputs.name} needs. Use a server that does, with --api openai."
        )
    if any(sample.images for sample in sample_set.samples.values()):
        _require_sight(target, redactor)


def _require_sight(target: TargetServer, redactor: Redactor) -> None:
    import PIL.Image

    PIL.Image.new("RGB", (224, 224), "teal").save(file := io.BytesIO(), "png")
    url = target.shown_urls(redactor)
    record = target.try_out(Turn([Message("user", [Image(file.getvalue()), _TEXT])], _CAP))
    if complaint := _complaint(record, redactor):
        raise EvalkitError(
            f"{url} refuses an image: {complaint}.\nThe questions have images, so serve a model that sees."
        )
    if (counted := record.usage.get("prompt")) and counted == target.try_out(Turn(_TEXT, _CAP)).usage.get("prompt"):
        raise EvalkitError(
            f"{url} counts {counted} tokens in a prompt with an image and without it, so it leaves images out. "
            "Serve a model that sees. If it only does not count them, give --no-test-connection."
        )


def _complaint(record: Record, redactor: Redactor) -> str | None:
    return redactor.complaint(record.failure.message).rstrip(".") if record.failure else None
