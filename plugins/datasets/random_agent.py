"""A made-up agent: a long system prompt, a context that grows by each tool's result, and some sub-agents."""

from collections.abc import Iterator
from itertools import count

from evalkit.plugin import Context, Conversation, Message, Turn, option

from .random_text import RandomText

_SUB_AGENTS, _SUB_AGENT_TURNS = (2, 3), (2, 4)


class RandomAgent(RandomText):
    """Random conversations of an agent. --prefix-length is its system prompt, and --input-tokens a tool's result."""

    defaults = {"multi_turn": True}

    sub_agent_chance: float = option(
        0.1, "That two or three sub-agents run before a turn.", metavar="FRACTION", minimum=0, maximum=1
    )

    def load(self, context: Context) -> Iterator[Conversation]:
        random, delay = context.shape_random, context.tool_delay()
        length, cap = self.length_samplers(context)
        systems: dict[tuple[int, bool], str] = {}

        def opening(variant: int, sub_agent: str | None) -> Turn:
            """Sub-agents have a system prompt of their own, of half the length."""
            key, size = (variant, sub_agent is None), self.prefix_length // (2 if sub_agent else 1)
            shared = size if key in systems else 0
            if key not in systems:
                systems[key] = context.words(size)
            messages = [Message("system", systems[key]), Message("user", context.words(length()))]
            return Turn(messages if size else messages[1:], cap(), None, shared, think_time=0.0, sub_agent=sub_agent)

        def result(sub_agent: str | None) -> Turn:
            # A message of the user, since a server refuses a result for a call that its model did not make.
            return Turn(context.words(length()), cap(), think_time=delay * random.expovariate(1), sub_agent=sub_agent)

        for index in count():
            variant, names = index % self.prefix_count, count(1)
            turns = [opening(variant, None)]
            for _ in range(random.randint(*context.turn_range()) - 1):
                for _ in range(random.randint(*_SUB_AGENTS) if random.random() < self.sub_agent_chance else 0):
                    name = f"agent {next(names)}"
                    turns += [
                        opening(variant, name),
                        *(result(name) for _ in range(random.randint(*_SUB_AGENT_TURNS) - 1)),
                    ]
                turns.append(result(None))
            yield Conversation(turns)
