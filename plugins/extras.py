"""Libraries that come with one of evalkit's extras."""

from importlib.util import find_spec

from evalkit.plugin import EvalkitError


def how_to_install(extra: str) -> str:
    """Return the cure for a missing extra. It never names a bare package: `evalkit` on PyPI is another project."""
    return (
        f'If evalkit came from a git URL, install "evalkit-perf[{extra}] @ git+URL" in the same way. '
        f'In a clone, run: pip install ".[{extra}]"'
    )


def require(library: str, extra: str, why: str = "") -> None:
    """Raise an error that names the extra to install, if a library is missing."""
    if not find_spec(library):
        raise EvalkitError(f"{why}{library} is not installed. {how_to_install(extra)}")
