"""Finds a model, and loads it on its device and in its precision."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from ..generation import RequestError, StartError, lacks
from ..reply_parser import Decode

log = logging.getLogger("evalkit_server")
_WIDENED = ("fp8", "compressed-tensors")  # the kinds of quantization that are undone on loading
_OTHER_WEIGHTS = ["*.onnx", "*.onnx_data", "*.gguf", "*.h5", "*.msgpack", "*.tflite", "*.ot", "original/*"]


@dataclass(frozen=True)
class Checkpoint:
    """The model to load, and where it may come from."""

    name: str  # a folder, or a name on a hub
    source: str | None = None  # None tries each hub in turn
    remote_code: bool = False
    random_weights: bool = False


@dataclass(frozen=True)
class Loaded:
    """A model on its device, with what reads its inputs."""

    model: Any
    tokenizer: Any
    processor: Any  # for images or audio; None for a model of text alone
    where: str  # its folder, or its name on Hugging Face


def not_installed(error: ModuleNotFoundError) -> RequestError:
    """Return the refusal of a request that needs a library which the server was started without."""
    return RequestError(f"This request needs a library. {lacks(error.name, 'server')}", 501)


def decoder(tokenizer: Any) -> Decode:
    """Return the quickest function that gives the text of some ids, special tokens included."""
    usual = transformers.PreTrainedTokenizerFast
    if all(getattr(type(tokenizer), name, None) is getattr(usual, name) for name in ("decode", "_decode")):
        return partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)  # several times as fast
    return partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _pick_dtype(name: str, device: torch.device, config: Any) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cpu":
        return torch.float32  # half precision is slower on most CPUs
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native and getattr(config, "dtype", None) != torch.float16 else torch.float16


def _from_modelscope(name: str) -> str:
    if not find_spec("modelscope_hub"):
        raise StartError(lacks("modelscope_hub", "modelscope"))
    from modelscope_hub.compat import snapshot_download

    return str(snapshot_download(name, ignore_patterns=_OTHER_WEIGHTS))


def _locate(checkpoint: Checkpoint) -> tuple[str, Any]:
    """Return what to give `from_pretrained`, and the model's configuration."""
    name, source = checkpoint.name, checkpoint.source
    if (folder := Path(name).expanduser()).is_dir():
        name, source = str(folder), "local"
    elif source == "local" or name.startswith(("/", ".", "~")):
        raise StartError(f"There is no folder {name}. --model takes a folder, or a name on a hub.")
    where = _from_modelscope(name) if source == "modelscope" else name
    try:
        return where, transformers.AutoConfig.from_pretrained(where, trust_remote_code=checkpoint.remote_code)
    except OSError:
        if source is None and find_spec("modelscope_hub"):
            with suppress(Exception):  # the first hub's answer is the one to report
                return _locate(replace(checkpoint, source="modelscope"))
        raise


def is_encoder(checkpoint: Checkpoint) -> bool:
    """Return whether the model was saved without a head to generate with, as those for embeddings are."""
    try:
        config = _locate(checkpoint)[1]
    except Exception:
        return False  # `load` will say what is wrong
    saved_as = (getattr(config, "architectures", None) or [""])[0]
    bare = saved_as.endswith(("Model", "ForMaskedLM")) and "LMHead" not in saved_as
    return bare and not getattr(config, "is_encoder_decoder", False)


def _model_class(config: Any) -> tuple[Any, bool]:
    """Return the class to load with, and whether the model has a processor."""
    if config.model_type == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq, True
    if config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText, True
    seq2seq = getattr(config, "is_encoder_decoder", False)
    return transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM, False


def _widened(config: Any, precision: torch.dtype) -> dict[str, Any]:
    """Return the options that widen FP8 weights. transformers' FP8 kernels are code from the hub, for a few GPUs."""
    quantization = getattr(config, "quantization_config", None) or {}
    method = quantization.get("quant_method")
    if method not in _WIDENED:
        return {}
    log.warning(
        "The %s weights are widened to %s, so speed and memory are those of that precision, and activations are not "
        "quantized.",
        method,
        str(precision).removeprefix("torch."),
    )
    config.quantization_config = quantization | {"dequantize": True}
    return {"config": config}


def _randomized(kind: Any, where: str, config: Any, device: torch.device, options: dict[str, Any]) -> Any:
    """Return a model of this configuration whose weights are made on the device, the same at every start."""
    quantization = getattr(config, "quantization_config", None)
    if quantization and quantization.get("quant_method") not in _WIDENED:
        raise StartError("--random-weights cannot make quantized weights. Leave it out, or use the unquantized model.")
    log.warning("The weights are random. They serve to measure speed, and the replies mean nothing.")
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        model = kind.from_config(config, **options)
    with suppress(OSError):  # not every model has that file
        model.generation_config = transformers.GenerationConfig.from_pretrained(where)
    return model


def load(
    checkpoint: Checkpoint, device: torch.device, dtype: str, attention: str | None = None, *, encoder: bool = False
) -> Loaded:
    """Load a model with its tokenizer. An `encoder` is loaded without a head to generate with."""
    transformers.utils.logging.set_verbosity_error()
    trust = {"trust_remote_code": checkpoint.remote_code}
    try:
        where, config = _locate(checkpoint)
        kind, has_processor = (transformers.AutoModel, False) if encoder else _model_class(config)
        processor = transformers.AutoProcessor.from_pretrained(where, **trust) if has_processor else None
        tokenizer = processor.tokenizer if processor else transformers.AutoTokenizer.from_pretrained(where, **trust)
        precision = _pick_dtype(dtype, device, config)
        options = {"dtype": precision, "attn_implementation": attention, **trust}
        widened = _widened(config, precision)
        if checkpoint.random_weights:
            model = _randomized(kind, where, config, device, options)
        else:
            model = kind.from_pretrained(where, **options, **widened).to(device)
        if widened:
            for module in model.modules():  # or older releases of transformers still round the activations to FP8
                module.quantization_enabled = False
    except StartError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400]
        raise StartError(
            f"Cannot load {checkpoint.name}: {reason}\nCheck --model; one with its own code needs --trust-remote-code."
        ) from error
    return Loaded(model.eval(), tokenizer, processor, where)
