"""Libraries that come with one of evalkit's extras."""

from importlib.util import find_spec

from evalkit.plugin import EvalkitError


def require(library: str, extra: str, why: str = "") -> None:
    if not find_spec(library):
        raise EvalkitError(f'{why}{library} is not installed. In evalkit\'s folder, run: pip install ".[{extra}]"')
