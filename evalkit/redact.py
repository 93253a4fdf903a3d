"""Masks secrets. Everything that is printed, stored or sent elsewhere goes through this module."""

import base64
import copy
import html
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, quote_plus, unquote, unquote_plus

from . import postgres_url

MASK = "***"
# Anything shorter could be an ordinary word, and is masked only where it reads as a credential.
_DISTINCT_LENGTH = 8
_LEAST_IN_AN_ERROR = 4  # from this length, a short secret is also masked as a whole word of a server's error
_LEAST_IF_MIXED = 5  # and from this, as a whole word anywhere, if it has both letters and other characters
_SECRET_VARIABLE = re.compile(
    r"(HF|HUGGING_?FACE|MODELSCOPE|WANDB|SWANLAB|RAY)\w*_(TOKEN|KEY|SECRET|PASSWORD)|\w*_API_(KEY|TOKEN)(_[AB])?"
)
_FLAG_VALUE = re.compile(r"(?<!\S)(--[\w-]+[= ]\s*)([^\s-]\S*)")
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])([\w.-]{1,64})(\s?=\s?|["']\s?:\s?|: ?(?=Bearer |\S*\d))(["']?(?:Bearer )?)([^\s,;&"'{}()\[\]]+)"""
)
_USER_INFO = re.compile(r"(?:(?<=://)|^(?![a-zA-Z]+://))([^/?#]*)@")
_LOGIN_IN_TEXT = re.compile(r"://[^\s/?#:@]*:[^\s/?#]+@")
_QUERY_VALUE = re.compile(r"([?&#](?:[^=&#]*=)?)([^&#]*)")
_PUBLIC_QUERY = re.compile(r"[?&]api-version=(\d{4}-\d\d-\d\d(-preview)?|v\d+|preview)|#gpu=\d{1,2}(,\d{1,2})*")

# The secrets of another program's command line are found by their names, by where they stand and by their shape.
_SECRET_NAME = re.compile(
    r"(^|_)(secret|password|passwd|passphrase|credentials?|authorization|apikey)(_|$)"
    r"|(^|_)(key|keys|token|auth|pwd|jwt|bearer|signature|sig|cookie)$|(access|auth|api)token$"
    r"|(secret|access|private)_?key|(password|passwd|secret)$|_pass$"
)
_INNOCENT_NAME = re.compile(
    r"(^|_)((eos|bos|pad|unk|sep|stop|end|start|image|mask)_token|cache_key|(first|second|single|multi)_pass)$"
)
# These mean a secret in a command, but not as a field of a request. -hft is llama.cpp's --hf-token.
_SECRET_IN_A_COMMAND = re.compile(
    r"(?i)(^|[-_.])(pass|pw|creds?|hft|licen[cs]e|(auth|access|api)[-_]tokens|(token|key)[-_]value)$|requirepass$"
)
_SECRET_IN_A_VARIABLE = re.compile(r"(?i)(^|_)(pass|pw|pwd|token|key)_")  # as in DB_PASS_PROD, but also TOKEN_LIMIT
_KEYWORDS = ("env", "export", "&&", "||", ";", "--")  # each ends the values of the flag before it
_SETS_A_VARIABLE = ("env", "export", "-e", "--env", "--setenv", "--build-arg")
_SETS_A_HEADER = ("-H", "--header", "--headers")
_SETS_A_LOGIN = ("-u", "--user", "--login")
_SETTING_VARIABLE = re.compile(
    r"(?i)(^|_)(backend|method|mode|level|d?type|format|devices?|ifname|host|dir|path|home|conf|debug|models?|lang)$"
)
_NAME = re.compile(r"-{0,2}[A-Za-z_][\w.-]*")
_PLACEHOLDER = r"\{[A-Za-z_][\w-]*\}"
# Numbers, switches, addresses, paths, files' names and a hub's ORGANISATION/MODEL.
_PLAIN = re.compile(
    rf"(?i)(\d{{1,6}}([.,:]|[kmgs]?$)|{_PLACEHOLDER}[,:]?)*|true|false|on|off|yes|no|auto|none|localhost(:\S+)?"
    r"|\w+://\S+|[.~]*/[\w./:{}-]*|[\w.{}-]+/[\w.:{}-]+|[\w./{}-]+\.(py|sh|gguf|jinja|json|toml|ya?ml)"
)
_PLAIN_OR_A_KEY = re.compile(r"\d{5,}|(?=.*[A-Z\d])\w+/\w+")  # base64 has slashes too
_URL_PASSWORD = re.compile(r"(?<=://)[^\s/:@]*:(\S+)@|(?<=://)([^\s/:@]+)@|^[\w.-]+:([^\s/]+)@(?!sha256:)")
_URL_QUERY_VALUE = re.compile(r"[?&](?!api-version=)[^\s=&?]+=([^\s&\"']+)")
_ISSUED_TOKEN = re.compile(
    r"(?<![\w/.-])(hf_(?=[a-z]*[A-Z\d])[A-Za-z\d]{10,}|(sk|nvapi|xai|glpat|xox[a-z])-[\w-]{16,}"
    r"|(gsk|gh[pousr]|github_pat)_\w{16,}|AKIA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]+\.[\w-]+\.[\w-]*)(?![\w/.-])"
)
_BEARER = re.compile(r"(?i)\b(bearer )(?=[\w.~+/=-]*\d)[\w.~+/=-]{8,}")
_UUID = re.compile(r"(?i)([a-z]+-)?[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}")


def _without_assignments(text: str, mask: Callable[[str], str]) -> str:
    def masked(match: re.Match[str]) -> str:
        if match[4].startswith(MASK):
            return match[0]
        name, value = "".join(match.group(1, 2, 3)), match[4]
        if _looks_secret(match[1]):
            return name + mask(value)
        # A value may hold an assignment of its own, as in `args=token=abc`.
        return name + _without_assignments(value[:512], mask) + value[512:]

    return _ASSIGNMENT.sub(masked, text)


def _spellings(secret: str) -> set[str]:
    """Return the forms in which a server or a library may echo a secret."""
    raw = secret.encode(errors="backslashreplace")
    escaped = json.dumps(secret)[1:-1]
    return {
        *(secret, escaped, escaped.replace("/", "\\/"), repr(secret)[1:-1], html.escape(secret)),
        *(quote(raw), quote(raw, safe=""), quote_plus(raw), raw.decode("latin-1")),
    }


def without_quotations(message: str, text: str) -> str:
    """Mask each part of a server's error message that quotes the text, in whole or in part."""
    if len(text) < _DISTINCT_LENGTH:
        return message
    size, spellings = min(len(text), 2 * _DISTINCT_LENGTH), (text, json.dumps(text), repr(text))
    kept, quoted_until = [], -1
    for at, character in enumerate(message):
        stretch = message[at : at + size]
        if len(stretch) == size and any(stretch in spelling for spelling in spellings):
            if at > quoted_until:
                kept.append(MASK)
            quoted_until = at + size
        elif at >= quoted_until:
            kept.append(character)
    return "".join(kept)


def without_keys(text: str) -> str:
    """Mask what has the shape of a key in text that another program kept, whose own keys are not known."""
    text = _LOGIN_IN_TEXT.sub(f"://{MASK}@", _ISSUED_TOKEN.sub(MASK, text))
    text = _URL_QUERY_VALUE.sub(lambda match: match[0].removesuffix(match[1]) + MASK, text)
    return _BEARER.sub(rf"\1{MASK}", text)


class Redactor:
    """Masks the secrets that it has been shown, and the environment's tokens."""

    def __init__(self) -> None:
        # Header values that are not secret, because another option shows them, such as the model's name.
        self.public: set[str] = set()
        self._long: list[str] = []
        self._short: set[str] = set()
        for name, value in os.environ.items():
            if _SECRET_VARIABLE.fullmatch(name.upper()):
                self.add(value)
            elif name == "EVALKIT_DB":
                self.database(value)
            elif name.lower().endswith(("_proxy", "_endpoint")):
                self.url(value)

    def add(self, secret: str) -> str:
        """Learn a secret, and return its mask."""
        secret = secret.strip()
        if len(secret) >= _DISTINCT_LENGTH:
            encoded = base64.b64encode(secret.encode(errors="replace")).decode().rstrip("=")
            self._long = sorted({*self._long, *_spellings(secret), encoded}, key=len, reverse=True)
        elif secret and secret != MASK:
            self._short.add(secret)
        return MASK

    def header(self, value: str) -> str:
        """Learn a header's value, and the token or cookies inside it."""
        if scheme := re.fullmatch(r"[A-Za-z-]+ +(\S+)", value.strip()):
            self.add(scheme[1])
        for inner in re.findall(r'=\s*"?([^;,"\s]{8,})', value):
            self.add(inner)
        return MASK if value in self.public else self.add(value)

    def url(self, url: str) -> str:
        """Learn a URL's password and query values, and return it without them."""

        def user_info(match: re.Match[str]) -> str:
            user, colon, password = match[1].partition(":")
            self.add(base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode())
            for secret in {password or user, unquote(password or user)}:
                self.add(secret)
            return f"{user}:{MASK}@" if colon and password else f"{MASK}@"

        def query_value(match: re.Match[str]) -> str:
            if _PUBLIC_QUERY.fullmatch(match[0]):
                return match[0]
            for secret in {match[2], unquote(match[2]), unquote_plus(match[2])}:
                self.add(secret)
            return match[1] + MASK if match[2] else match[1]

        return _QUERY_VALUE.sub(query_value, _USER_INFO.sub(user_info, url, count=1))

    def database(self, location: str) -> None:
        """Learn the password, if this is a PostgreSQL URL."""
        if postgres_url.is_postgres(location):
            for secret in postgres_url.split(location).secrets.values():
                self.add(secret)

    def fields(self, value: Any, secret: bool = False) -> Any:
        """Learn the secret-looking fields of a JSON value, and return it without them."""
        if isinstance(value, Mapping):
            return {
                key: self.fields(item, secret or _looks_secret(str(key)) or str(key).endswith("headers"))
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.fields(item, secret) for item in value]
        if secret and (isinstance(value, str) or (type(value) is int and value > 999)):
            return self.header(str(value))
        if not isinstance(value, str):
            return value
        if re.fullmatch(r"(?i:bearer) \S+", value):
            return self.header(value)
        if re.fullmatch(r"\w+://\S+", value):
            return self.url(value)
        if re.match(r"--?[A-Za-z]", value):  # another program's flags
            return self.command([value])[0]
        value = _FLAG_VALUE.sub(self._flag, value)
        return self.text(_LOGIN_IN_TEXT.sub(lambda match: self.url(match[0]), value))

    def assignments(self, value: Any) -> Any:
        """Learn secrets written like `token=abc` in a JSON value's strings, and return it with them masked."""
        if isinstance(value, Mapping):
            return {key: self.assignments(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.assignments(item) for item in value]
        return _without_assignments(value, self.add) if isinstance(value, str) else value

    def command(self, words: Sequence[str], public: Collection[str] = ()) -> list[str]:
        """Learn the secrets among another program's arguments, and return those without them.

        `public` are texts that are shown anyway, such as a grid's values.
        """
        masked = _CommandMasker(self._add_argument, {*public, *self.public}).words(words)
        return [self.text(self.assignments(word)) for word in masked]

    def _add_argument(self, secret: str) -> None:
        self.header(secret)
        self.add(secret)
        self.add(unquote(secret))

    def knowing(self, header_values: Iterable[str]) -> "Redactor":
        """Return a copy that also masks one request's headers. A trace has too many for one redactor to learn."""
        informed = copy.copy(self)
        informed._short = set(self._short)
        for value in header_values:
            informed.header(value)
        return informed

    def _flag(self, match: re.Match[str]) -> str:
        """Mask a secret's value after a flag in free text."""
        return match[1] + self.add(match[2].strip("'\"")) if _looks_secret(match[1].strip("-= ")) else match[0]

    def text(self, text: str) -> str:
        """Mask prompts, outputs and evalkit's messages. A short secret is masked only where it looks like one."""
        for secret in self._long:
            if secret in text:
                text = text.replace(secret, MASK)
        for secret in self._short:
            if secret in text:
                word = rf"{re.escape(secret)}(?![\w-])"
                if len(secret) >= _LEAST_IF_MIXED and not secret.isalpha() and re.search("[A-Za-z]", secret):
                    text = re.sub(rf"(?<![\w-]){word}", MASK, text)
                else:
                    text = re.sub(rf"((?i:bearer |(?:key|token|password)[\"']?[:=] ?[\"']?)){word}", rf"\1{MASK}", text)
        return text

    def error(self, text: str) -> str:
        """Mask a server's error message more strictly, since it is likely to quote what it was sent."""
        text = _without_assignments(self.text(text), lambda value: MASK if len(value) >= _DISTINCT_LENGTH else value)
        for secret in self._short:
            if len(secret) >= _LEAST_IN_AN_ERROR:
                text = re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", MASK, text)
        return text

    def complaint(self, text: str, most: int = 300) -> str:
        """Return a server's error message for a sentence of ours: masked, and only then shortened to one line."""
        return " ".join(self.error(text).split())[:most]

    def values(self, value: Any) -> Any:
        """Apply `text` to every string of a JSON value."""
        if isinstance(value, Mapping):
            return {self.values(key): self.values(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.values(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def strings(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Apply `text` to the values of a flat row."""
        return {name: self.text(value) if isinstance(value, str) else value for name, value in row.items()}


def _looks_secret(name: str) -> bool:
    """Return whether a field, a flag or a variable of this name holds a secret."""
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _INNOCENT_NAME.search(words)


def _names_a_secret(word: str) -> bool:
    name = word.strip("-")
    if not _NAME.fullmatch(word) or name.startswith("no-") or _INNOCENT_NAME.search(name.lower().replace("-", "_")):
        return False
    return _looks_secret(name) or bool(_SECRET_IN_A_COMMAND.search(name))


def _looks_random(value: str) -> bool:
    """Return whether it is a known kind of token, or has a long stretch of mixed letters and digits."""
    if _ISSUED_TOKEN.fullmatch(value):
        return True
    if not re.fullmatch(r"\w[\w+/=-]*", value):
        return False
    stretches = re.findall(r"[A-Za-z0-9]{16,}", value)
    return bool(_UUID.fullmatch(value)) or any(len(re.findall(r"\d+", stretch)) >= 3 for stretch in stretches)


class _CommandMasker:
    """Masks a command's secrets, and tells `learn` of each. Values within `public` are masked only if surely secret."""

    def __init__(self, learn: Callable[[str], object], public: Collection[str] = ()) -> None:
        self._learn, self._public = learn, public

    def words(self, words: Sequence[str]) -> list[str]:
        shown, owner, place = [], "", 0  # `owner` is the flag or name whose values these are
        for word in words:
            is_first_value = place == 0 and _names_a_secret(owner) and not word.startswith("--")
            if word in _KEYWORDS or (is_first_value and word in ("Bearer", "Basic")):
                shown.append(word)
                owner, place = word if word in _KEYWORDS else owner, 0
            elif re.match(r"--?[A-Za-z]", word) and not (is_first_value and len(word) > 5):  # a key may begin with -
                shown.append(self._word(word, "", 0))
                owner, place = word.partition("=")[0], int("=" in word)
            else:
                shown.append(self._word(word, owner, place))
                place += 1
                # As in `--header Authorization VALUE`. But `-e HF_TOKEN` passes a variable on, and has no value.
                if shown[-1] == word and _names_a_secret(word) and owner not in _SETS_A_VARIABLE:
                    owner, place = word, 0
                elif owner == "env" and "=" not in word:
                    owner = ""
        return shown

    def _word(self, word: str, owner: str, place: int) -> str:
        if _names_a_secret(owner) and (place == 0 or (owner.startswith("-") and not _PLAIN.fullmatch(word))):
            return self._secret(word)
        if _names_a_secret(owner) and owner.startswith("-") and _PLAIN_OR_A_KEY.fullmatch(word):
            return self._doubtful(word)
        if word.startswith("{"):
            with suppress(ValueError, RecursionError):
                if (masked := self._json(value := json.loads(word), "")) != value:
                    return json.dumps(masked, ensure_ascii=False)
        inner = re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", word)
        if len(inner) > 1 and (re.match(r"-.*\s-", word) or re.fullmatch(r"-[aelx]*c", owner)):
            return self._script(word, inner)
        if header := re.fullmatch(r"([\w-]+)(: *|=)(\S.*)", word, re.DOTALL):
            name, separator, value = header.groups()
            is_a_login = owner in _SETS_A_LOGIN and separator != "=" and not _PLAIN.fullmatch(word)
            if _names_a_secret(name) or is_a_login or (owner in _SETS_A_HEADER and place == 0):
                return name + separator + self._secret(value)
        name, _, value = word.partition("=")
        if value.strip("=") and _NAME.fullmatch(name):
            if name.startswith("-") or _names_a_secret(name):
                return f"{name}={self._word(value, name, 0)}"
            is_variable = owner in _SETS_A_VARIABLE or name.isupper()
            is_suspect = _SECRET_IN_A_VARIABLE.search(name) or ("/" in value and not _SETTING_VARIABLE.search(name))
            may_be_a_key = is_suspect and _PLAIN_OR_A_KEY.fullmatch(value)
            if is_variable and (may_be_a_key or not (_SETTING_VARIABLE.search(name) or _PLAIN.fullmatch(value))):
                return f"{name}={self._doubtful(value)}"
            return f"{name}={self._word(value, '', 0)}"
        if len(inner) > 1 and not word.lstrip().startswith("{"):
            return self._script(word, inner)
        if _looks_random(word) and not owner.endswith("revision"):
            return self._secret(word) if _ISSUED_TOKEN.fullmatch(word) else self._doubtful(word)
        for shape in (_URL_PASSWORD, _ISSUED_TOKEN, *([_URL_QUERY_VALUE] if "://" in word else [])):
            word = shape.sub(self._within, word)
        if "://" in word:  # a webhook has its secret in its path
            word = "/".join(self._doubtful(part) if _looks_random(part) else part for part in word.split("/"))
        return word

    def _json(self, value: Any, owner: str) -> Any:
        """Mask a JSON value, whose keys stand to their values as flags do."""
        if isinstance(value, dict):
            return {key: self._json(item, owner if _names_a_secret(owner) else key) for key, item in value.items()}
        if isinstance(value, list):
            return [self._json(item, owner) for item in value]
        return self._word(value, owner, 0) if isinstance(value, str) else value

    def _script(self, text: str, quoted: Sequence[str]) -> str:
        """Mask a word that is a command itself, as after `sh -c`."""
        bare = [re.sub(r"""^([\w-]+=)?(["'])(.*)\2$""", r"\1\3", word, flags=re.DOTALL) for word in quoted]
        for before, plain, after in zip(quoted, bare, self.words(bare), strict=True):
            if after != plain:
                text = re.sub(rf"(?<!\S){re.escape(before)}(?!\S)", after.replace("\\", r"\\"), text)
        return text

    def _within(self, match: re.Match[str]) -> str:
        start, end = next(match.span(group) for group in range(1, match.re.groups + 1) if match[group])
        whole = match.string
        return whole[match.start() : start] + self._secret(whole[start:end]) + whole[end : match.end()]

    def _secret(self, value: str) -> str:
        if not value or re.fullmatch(rf"{_PLACEHOLDER}|{re.escape(MASK)}\w{{0,3}}", value):
            return value
        self._learn(value)
        return MASK

    def _doubtful(self, value: str) -> str:
        """Mask what may be a secret or a setting. A short checksum still shows `--resume` that it has changed."""
        if any(value in known for known in self._public) or value.startswith(MASK):
            return value
        self._learn(value)
        return f"{MASK}{zlib.crc32(value.encode(errors='replace')) % 4096:03x}"
