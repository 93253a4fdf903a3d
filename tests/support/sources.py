"""The turns that some options give, without a server."""

import json
import sys
from itertools import islice
from pathlib import Path

from evalkit.config import Config
from evalkit.eval_settings import EvalSettings
from evalkit.redact import Redactor
from evalkit.workload import tokenizer
from evalkit.workload.exam import Exam
from evalkit.workload.lengths import Ruler
from evalkit.workload.source import Source


def turns(count, *, chat=True, **options):
    config = Config.build(options, Redactor())
    settings = config.settings
    ruler = Ruler(settings.tokenizer_path and tokenizer.load(settings.tokenizer_path), chat)
    source = Source(config.dataset, settings, ruler, (0, 0), lambda note: print(note, file=sys.stderr))
    return [prompt.turns[0] for prompt in islice(source.prompts(settings.lengths[0], 0), count)]


def write_rows(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def exam(*, chat=True, **options):
    config = Config.build(options, Redactor(), EvalSettings)
    settings = config.settings
    ruler = Ruler(settings.tokenizer_path and tokenizer.load(settings.tokenizer_path), chat)
    made = Exam(config.task, settings, ruler, lambda note: print(note, file=sys.stderr))
    made.first(settings.lengths[0])
    return made
