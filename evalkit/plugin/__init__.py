"""The plugin interfaces and the types that they exchange. Plugins import nothing else from evalkit.

A plugin is a class whose annotated attributes are its options. It never touches a socket or a clock.
"""

from ..errors import BadRowError, EvalkitError
from .api import Api, Deltas, Launch, Parser, Reply, Request, Server, ServerMetric, Target
from .dataset import Context, Dataset, Files, Row, Tokenizer, Trace, TraceSize
from .options import option, seconds
from .registry import register
from .task import Answer, Sample, Score, Task
from .tracker import Tracker
from .turn import Audio, Batch, Conversation, Image, Message, ToolCall, ToolLoop, ToolResult, Turn

__all__ = [
    "Answer",
    "Api",
    "Audio",
    "BadRowError",
    "Batch",
    "Context",
    "Conversation",
    "Dataset",
    "Deltas",
    "EvalkitError",
    "Files",
    "Image",
    "Launch",
    "Message",
    "Parser",
    "Reply",
    "Request",
    "Row",
    "Sample",
    "Score",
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
    "option",
    "register",
    "seconds",
]
