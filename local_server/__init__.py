"""A small inference server for Hugging Face models. `Engine` is its generator, without the HTTP."""

from typing import TYPE_CHECKING

from .generation import RequestError, Result

__all__ = ["Engine", "RequestError", "Result"]

if TYPE_CHECKING:
    from .engine.core import Engine
else:

    def __getattr__(name):
        if name != "Engine":
            raise AttributeError(f"module 'evalkit_server' has no attribute {name!r}")
        from .engine.core import Engine  # it needs torch, which the simulated server does not

        return Engine
