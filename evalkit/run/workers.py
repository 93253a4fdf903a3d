"""How many workers a load needs, and how many connections they can hold."""

import math
import resource
from collections.abc import Callable, Sequence

from ..config.load import LoadSettings
from ..errors import EvalkitError
from ..load.schedule import Load
from ..system import system

_SPARE_FILES = 32
# What one worker carries with room to spare, for `--workers auto`. That leaves a core to the main process.
_CONCURRENCY_PER_WORKER, _RATE_PER_WORKER = 512, 200


def worker_count(settings: LoadSettings, load: Load) -> int:
    """Return how many workers send a load."""
    if settings.workers == "auto" and load.rate and load.concurrency:
        count = 1  # a cap that is split makes requests wait while another worker has a free slot
    elif settings.workers == "auto":
        rate = load.peak_rate if load.stages else load.rate
        need = rate / _RATE_PER_WORKER if rate else (load.concurrency or 1) / _CONCURRENCY_PER_WORKER
        count = math.ceil(need) if settings.ray else max(1, min(math.ceil(need), system.usable_cores() - 1))
    else:
        count = int(settings.workers)
    return min(count, load.concurrency or count)


def most_concurrency(settings: LoadSettings, load: Load) -> float:
    """Return the concurrency that the limit on open files allows. Each worker raises that to the hard limit."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard == resource.RLIM_INFINITY or settings.ray:
        return math.inf
    return (min(hard, 2**20) - _SPARE_FILES) * worker_count(settings, load)


def check_loads(settings: LoadSettings, loads: Sequence[Load], note: Callable[[str], None]) -> None:
    """Refuse a load that needs more connections than the workers can hold."""
    for load in loads:
        total = load.number + load.warmup if load.number and not load.fills else math.inf
        if min(load.concurrency or 0, total) > (most := most_concurrency(settings, load)):
            raise EvalkitError(
                f"--parallel {load.concurrency} is over the {most:,.0f} connections that the limit on open files "
                "allows. Raise it (ulimit -Hn), or add --workers."
            )
    if settings.parallel and loads[0].rate and worker_count(settings, loads[0]) > 1:
        note("--parallel is split among the workers, so a request may wait at one while another has room.")
