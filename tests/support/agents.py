"""A made-up recording of an agent, in the layout of the public ones."""

import json
from pathlib import Path

BLOCK = 16


def request(at, blocks, out, pause=0.0, extra=5):
    return {
        "t": at,
        "in": BLOCK * len(blocks) + extra,
        "out": out,
        "hash_ids": blocks,
        "api_time": 1,
        "think_time": pause,
    }


def sub_agent(name, at, *requests):
    return {"type": "subagent", "agent_id": name, "t": at, "duration_ms": 4000, "requests": list(requests)}


def recording(name="one"):
    """Its requests have 1 to 8 tokens out, in order. As in the public traces, a sub-agent's `t` is when it ended."""
    system, helper = list(range(1, 9)), list(range(21, 27))
    requests = [
        request(0, system, 1),
        request(3, [*system, 9, 10], 2, pause=2),
        sub_agent("a", 8, request(0, [*helper, 27], 3), request(2, [*helper, 27, 28], 4, pause=1)),
        sub_agent("b", 8, request(0, [*range(41, 47), 29], 5), request(2, [*range(41, 47), 29, 30], 6, pause=1)),
        request(11, [*system, 9, 10, 11], 7, pause=7),
        request(1000, [*system, 12], 8, pause=988),
    ]
    return {"id": name, "block_size": BLOCK, "hash_id_scope": "local", "requests": requests}


def write(document, name="agent.json"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps(document, indent=1))
    return name
