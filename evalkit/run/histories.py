"""What each conversation has sent so far, from which its next request's counts of tokens follow."""

from ..load.record import Record


class Histories:
    """A number of tokens for each agent of each conversation that goes on."""

    def __init__(self) -> None:
        self._tokens: dict[int, dict[int, int]] = {}

    def before(self, record: Record) -> int:
        return self._tokens.get(record.job, {}).get(record.agent, 0)

    def keep(self, record: Record, tokens: int) -> None:
        if record.last:
            self._tokens.pop(record.job, None)
        else:
            self._tokens.setdefault(record.job, {})[record.agent] = tokens
