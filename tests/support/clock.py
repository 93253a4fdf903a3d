"""An event loop in simulated time."""

import asyncio


class JumpingLoop(asyncio.SelectorEventLoop):
    """Jumps to each timer instead of waiting for it."""

    now = 0.0

    def __init__(self):
        super().__init__()
        self._selector.select = self._jump

    def time(self):
        return self.now

    def _jump(self, timeout):
        self.now += timeout
        return []
