"""The turns that some options give, without a server."""

import sys
from itertools import islice

from evalkit.config import Config
from evalkit.redact import Redactor
from evalkit.workload import tokenizer
from evalkit.workload.lengths import Ruler
from evalkit.workload.source import Source


def turns(count, *, chat=True, **options):
    config = Config.build(options, Redactor())
    settings = config.settings
    ruler = Ruler(settings.tokenizer_path and tokenizer.load(settings.tokenizer_path), chat)
    source = Source(config.dataset, settings, ruler, (0, 0), lambda note: print(note, file=sys.stderr))
    return [prompt.turns[0] for prompt in islice(source.prompts(settings.lengths[0], 0), count)]
