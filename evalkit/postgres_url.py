"""Recognises a PostgreSQL URL, and separates its passwords from the rest."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from .errors import EvalkitError

_SCHEME = re.compile(r"postgres(ql)?(\+\w+)?://", re.IGNORECASE)
_IN_QUERY = re.compile(r"(?<=[?&])(password|sslpassword)=((?:[^&]|&(?!\w+=))*)&?")
_GARBLED = re.compile(r"\bpostgres(ql)?(\+\w+)?:|\b(password|dbname)=", re.IGNORECASE)
_ANY_URL = re.compile(r"[^/]*\w:/")  # pathlib leaves only one of a URL's two slashes


class PostgresUrl(NamedTuple):
    """A PostgreSQL URL without its passwords, and those passwords."""

    public: str
    secrets: dict[str, str]  # keyed by libpq's parameter names


def is_postgres(location: str) -> bool:
    """Return whether a database's location is a PostgreSQL URL, and not a file."""
    return bool(_SCHEME.match(location))


def is_connection_string(location: str) -> bool:
    """Return whether it was meant as a URL of any kind, or as libpq's keywords, and not as a file's name."""
    return bool(_GARBLED.search(location) or _ANY_URL.match(location))


def refuse_garbled(location: str) -> None:
    """Reject a malformed PostgreSQL URL, or any other. It would be taken for a file, and named after its password."""
    if is_connection_string(location) and not is_postgres(location):
        raise EvalkitError(
            "A database is a file's path, or postgresql://USER@HOST:PORT/NAME with nothing before it. Write it so."
        )


def split(url: str) -> PostgresUrl:
    """Take the passwords out of the URL. If one is not escaped, libpq's error message would quote it."""
    rest = _SCHEME.sub("", url, count=1)
    secrets = {name: unquote(value) for name, value in _IN_QUERY.findall(rest)}
    rest = _IN_QUERY.sub("", rest).rstrip("?&")
    if login := re.fullmatch(r"([^:/?]*):(?!\d+(?:/[^@?]*)?\?[^@]*=)(.*)@([^@]*)", rest, re.DOTALL):
        rest, secrets["password"] = f"{login[1]}@{login[3]}", unquote(login[2])
    return PostgresUrl(f"postgresql://{rest}", secrets)


def shown(location: str) -> str:
    """Return a database's location without any password."""
    return split(location).public if is_postgres(location) else location
