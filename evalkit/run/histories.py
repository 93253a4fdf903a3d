"""The tokens in each conversation's history so far, which its next request's prompt includes."""

from ..load.record import Record


class Histories:
    """A token count for each agent of each open conversation."""

    def __init__(self) -> None:
        self._tokens: dict[int, dict[int, int]] = {}

    def before(self, record: Record) -> int:
        return self._tokens.get(record.job, {}).get(record.agent, 0)

    def keep(self, record: Record, tokens: int) -> None:
        if record.last:
            self._tokens.pop(record.job, None)
        else:
            self._tokens.setdefault(record.job, {})[record.agent] = tokens
