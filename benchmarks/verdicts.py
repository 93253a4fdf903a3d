"""Prints each result beside its target, and remembers a miss."""

import sys


class Verdicts:
    def __init__(self):
        self.missed = False

    def holds(self, what, met, shown=""):
        self.missed |= not met
        print(f"{'ok  ' if met else 'MISS'} {what}{': ' if shown else ''}{shown}", flush=True)

    def at_most(self, what, value, limit):
        self.holds(what, value <= limit, f"{value:.3g} (at most {limit:g})")

    def at_least(self, what, value, limit):
        self.holds(what, value >= limit, f"{value:.3g} (at least {limit:g})")

    def exit(self):
        sys.exit(int(self.missed))
