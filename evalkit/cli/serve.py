"""`evalkit serve`. The server is a package of its own, with its own flags."""

from collections.abc import Sequence

from ..report.terminal import Terminal


def run(words: Sequence[str], terminal: Terminal) -> int:
    from evalkit_server.command import main

    main(words)
    return 0
