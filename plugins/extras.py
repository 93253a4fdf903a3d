"""Libraries that come with one of evalkit's extras."""

from importlib.util import find_spec

from evalkit.plugin import EvalkitError, how_to_install


def require(library: str, extra: str, why: str = "") -> None:
    """Raise an error that names the extra to install, if a library is missing."""
    if not find_spec(library):
        raise EvalkitError(f"{why}{library} is not installed. {how_to_install(extra)}")
