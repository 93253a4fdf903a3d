"""The check of `seed`."""

from evalkit.plugin import Check, Endpoint, Finding, Observed, Turn

from .replies import quoted, trouble

_PROMPT = "Invent a strange animal, give it a name, and describe it."
_TRIES = 4


class Seed(Check):
    """One seed gives one reply, and another seed another."""

    order = 6

    def run(self, server: Endpoint) -> Finding:
        def sampled(seed: int) -> Observed:
            return server.ask(Turn(_PROMPT, 20, fields={"temperature": 1, "seed": seed}), stream=False)

        # The first fills the prefix cache, which can change the rounding. So can a near tie, hence several tries.
        replies = [sampled(7), sampled(7)]
        while not trouble(*replies) and replies[-1].said != replies[-2].said and len(replies) < _TRIES:
            replies.append(sampled(7))
        if finding := trouble(*replies):
            return finding
        if replies[-1].said != replies[-2].said:
            return Finding("fail", f"One seed gave {quoted(replies[-2].said)}, and then {quoted(replies[-1].said)}.")
        if not replies[-1].said:
            return Finding(
                "skipped", "The replies are empty. If the model reasons first, turn that off with --extra-args."
            )
        expected = replies[-1].said
        if (other := sampled(8)).said == expected:
            other = sampled(9)
        if finding := trouble(other):
            return finding
        if other.said == expected:
            return Finding(
                "skipped", "Every seed gives the same reply at temperature 1, so nothing shows that it counts."
            )
        if (again := sampled(7)).said != expected:
            again = sampled(7)
        if finding := trouble(again):
            return finding
        if again.said != expected:
            return Finding("fail", f"One seed gave {quoted(expected)}, and later {quoted(again.said)}.")
        return Finding("pass", "One seed gave the same reply each time, and another seed a different one.")
