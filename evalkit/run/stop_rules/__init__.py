"""Reasons to end a run before its time."""

from functools import partial

from ...config.load import LoadSettings
from .base import MakeStopRule
from .failures import QuotaSpent, ServerGone, TooManyErrors


def usual_stop_rules(settings: LoadSettings) -> tuple[MakeStopRule, ...]:
    """Return the stop rules of every run. A planner may add to them."""
    return (
        ServerGone,
        QuotaSpent,
        partial(TooManyErrors, settings.error_limit),
    )
