"""The plugin interfaces and the types that they exchange. Plugins import nothing else from evalkit.

A plugin is a subclass of `Api`, `Dataset`, `Task`, `Scorer`, `Check` or `Tracker`. Its annotated attributes are its
options. It never opens a socket or reads a clock: evalkit sends the requests and times them.
"""

from ..errors import BadRowError, EvalkitError, how_to_install, shown_path, suggest
from .api import Api, Deltas, Launch, Logprob, Parser, Reply, Request, Server, ServerMetric, Target
from .check import Check, Endpoint, Finding, Markers, Observed
from .dataset import Context, Dataset, Files, Row, Tokenizer, Trace, TraceSize
from .options import Options, option, seconds
from .registry import find_scorer, register
from .scan import lines_between
from .task import PER_BYTE, PER_TOKEN, Answer, Likelihood, Sample, Score, Scorer, Scores, Task, Window
from .tracker import Tracker
from .turn import Audio, Batch, Conversation, Image, Message, ToolCall, ToolLoop, ToolResult, Turn

__all__ = [
    "PER_BYTE",
    "PER_TOKEN",
    "Answer",
    "Api",
    "Audio",
    "BadRowError",
    "Batch",
    "Check",
    "Context",
    "Conversation",
    "Dataset",
    "Deltas",
    "Endpoint",
    "EvalkitError",
    "Files",
    "Finding",
    "Image",
    "Launch",
    "Likelihood",
    "Logprob",
    "Markers",
    "Message",
    "Observed",
    "Options",
    "Parser",
    "Reply",
    "Request",
    "Row",
    "Sample",
    "Score",
    "Scorer",
    "Scores",
    "Server",
    "ServerMetric",
    "Target",
    "Task",
    "Tokenizer",
    "ToolCall",
    "ToolLoop",
    "ToolResult",
    "Trace",
    "TraceSize",
    "Tracker",
    "Turn",
    "Window",
    "find_scorer",
    "how_to_install",
    "lines_between",
    "option",
    "register",
    "seconds",
    "shown_path",
    "suggest",
]
