"""Servers that evalkit starts for the run."""

from .openai import OpenAI


class Local(OpenAI):
    """The bundled server, started on --model for the run."""

    starts_server = True
