"""Recognising text that may be a secret, and keeping it out of messages."""

import json
import os
import re
from functools import lru_cache, partial
from itertools import islice
from types import ModuleType
from typing import Any
from urllib.parse import quote, quote_plus

HIDDEN = "***"

# A name is judged by its last words, so `num_tokens` and `key_reward` are innocent.
_ALWAYS_SECRET = re.compile(
    r"(password|passwd|passphrase|passcode|(^|_)pwd"
    r"|(^|_)(api|app|access|secret|private|auth|account|licen[cs]e|wandb|subscription)_?key(_id)?"
    r"|(^|_)(api|access|auth|bearer|refresh|session)_?token|(^|_)client_?secret)$"
)
# With a number, these are more likely a part of the task: `secret: 7`, `token: 3`.
_SECRET_IF_TEXT = re.compile(
    r"((^|_)(token|secret|credentials?|auth|authorization|cookie|pw|dsn|webhook(_url)?)|_pass)$"
)
# With a plain word, so are these: `observation_key: achieved_goal`.
_SECRET_UNLESS_A_WORD = re.compile(r"(^|_)(keys?|pass|app_?id|sid|signature)$")
_VOCABULARY = re.compile(r"(^|_)(pad|eos|bos|unk|mask|sep|cls|start|end|stop|player)_token$")
_WORD = re.compile(r"[A-Za-z][a-z_./ ]*|.{0,5}")
_TICKER = re.compile(r"[A-Z]{1,5}")  # Such as `token: ETH`.

# A password may hold "/" or "@", but `host:5000/a@b` has none.
_URL_LOGIN = re.compile(r"(?<=://)(?:[^\s/:]{0,256}:(?!\d+/)(?:(?!://)\S){0,2048}|[^\s/]{1,2048})@")
# Oracle's and MySQL's connection strings have a login with no "://" before it.
_DATABASE_LOGIN = re.compile(r"(?<=jdbc:oracle:thin:)[^\s@]{1,512}@|(?<!\S)[^\s@]{1,512}@(?=tcp\()")
_URL_PARAMETER = re.compile(r"(?i)([?&;](?:[\w-]{0,32}signature|sig|key)=)[^\s&;'\"]+")
# HTTP clients also quote a path without its host: "with url: /v2/quote".
_URL_TAIL = re.compile(r"""(://[^\s/?#'"]{1,256}|\burl: (?=/))([/?#][^\s'")]+)""")
_NAME = re.compile(r"""(?<![\w.-])(?:(--[\w-]+) +(?!-)|([\w.-]+)['"]?(?:=|: *))""")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|(?:Basic |Bearer )?[^\s'"]+""")
_KNOWN_TOKEN = re.compile(
    r"\b(?:(?:hf_|gh[pousr]_)[A-Za-z0-9]{30,}|(?:wandb_v1_|github_pat_|sk-)[\w-]{30,}"
    r"|AKIA[A-Z0-9]{16}\b|Bearer [\w.~+/=-]{12,})"
)
_MIXED_WORD = re.compile(r"(?<![A-Za-z0-9])(?=[0-9]*[A-Za-z])(?=[A-Za-z]*[0-9])[A-Za-z0-9]{10,}")

_SHORTEST_SECRET = 4  # Hiding a value such as "1" would garble every message.
_SHORTEST_GUESS = 8
_MOST_ITEMS = 200  # An environment may hold a whole data set.

is_our_command = False
"""Whether this process is a jaxrl command, so that we can tell which of its arguments are safe."""
_secrets: dict[str, str] = {}
"""Each secret that this process has handed on, and what stands for it in messages."""
_private: dict[str, str] = {}
"""Other text that a sink's options or a user's object holds. A terminal may show it."""


def is_secret(key: str, value: Any = "any value") -> bool:
    """Whether a setting of this name, dotted or not, and this value is taken for a credential."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.' ]", "_", key).lower()
    if value is None or isinstance(value, bool):
        return False
    if _ALWAYS_SECRET.search(name):
        return True
    value = value.ravel().tolist() if hasattr(value, "ravel") else value
    items = value if isinstance(value, list | tuple) else [value]
    items = [x for x in items if not (isinstance(x, int | float) or _TICKER.fullmatch(str(x)))]
    if _SECRET_IF_TEXT.search(name):
        return bool(items) and not _VOCABULARY.search(name)
    odd = any(isinstance(x, str) and not _WORD.fullmatch(x) for x in items)
    return odd and bool(_SECRET_UNLESS_A_WORD.search(name))


def holds_secret(text: str) -> bool:
    """Whether it has a login, a URL that may grant access, or a secret variable's value."""
    tails = [tail for _, tail in _URL_TAIL.findall(text)]
    return (
        any("?" in tail or _MIXED_WORD.search(tail) for tail in tails)
        or redact(text) != text
        or any(value in text for value in _secret_variables())
    )


def looks_random(text: str) -> bool:
    """Whether it has a long jumble of letters and digits, as most keys do."""
    return any(
        len(word) >= 16 and len(set(word)) >= 10 and len(re.findall(r"[0-9]+", word)) > 1
        for word in _MIXED_WORD.findall(text)
    )


def note_secret(value: str, shown: str = HIDDEN) -> None:
    if len(value) >= _SHORTEST_SECRET:
        _secrets.setdefault(value, shown)


def note_private(text: str) -> None:
    if len(text) >= _SHORTEST_GUESS:
        _private[text] = HIDDEN


def note_held_text(thing: Any) -> None:
    """Note the text in an object's attributes, in theirs, and in a `partial`'s arguments."""

    def held(each: Any) -> list[Any]:
        if isinstance(each, partial):
            return [*each.args, *each.keywords.values()]
        if isinstance(each, list | tuple):
            return list(each[:_MOST_ITEMS])
        fields = each if isinstance(each, dict) else getattr(each, "__dict__", None)
        is_data = isinstance(fields, dict) and not isinstance(each, ModuleType)
        return list(islice(fields.values(), _MOST_ITEMS)) if is_data else []  # type: ignore[union-attr]

    level = [thing]
    for _ in range(3):  # As deep as `self.client.headers["X-Key"]`.
        level = [value for each in level[:_MOST_ITEMS] for value in held(each)]
        for value in level:
            if isinstance(value, str):
                note_private(value)


def hide_secrets(text: str) -> str:
    """Hide the values that are known to be secrets, and change nothing else."""
    return _replace(text, _secret_variables() | _secrets)


def scrub(text: str) -> str:
    """For an error that is stored or sent. Nobody vetted it, so whatever could be a secret goes."""
    text = redact(_replace(text, _private | _secret_variables() | _secrets))
    text = _URL_TAIL.sub(rf"\1/{HIDDEN}", text)
    return _MIXED_WORD.sub(lambda word: HIDDEN if looks_random(word[0]) else word[0], text)


def scrubbed_error(error: BaseException) -> str:
    return scrub(f"{type(error).__name__}: {error}")


def redact(text: str) -> str:
    """Drop URLs' logins, and hide the values of secret names. Give one argument at a time."""
    text = _DATABASE_LOGIN.sub("", _URL_LOGIN.sub("", text))
    text = _URL_PARAMETER.sub(rf"\1{HIDDEN}", text)
    text = _KNOWN_TOKEN.sub(HIDDEN, text)
    pieces, done = [], 0
    for name in _NAME.finditer(text):
        value = _VALUE.match(text, name.end()) if name.start() >= done else None
        if value is None or value[0].lstrip("'\"").startswith("${"):
            continue
        # A lone `key=value` is one argument, whose value may hold spaces.
        whole_argument = name.start() == 0 and name[0].endswith("=")
        number = re.fullmatch(r"-?[\d.]+[,}\]]*", value[0])
        meant = text[value.start() :] if whole_argument else value[0].strip("'\",}]")
        if is_secret(name[1] or name[2], 0 if number else meant):
            pieces += [text[done : value.start()], HIDDEN]
            done = len(text) if whole_argument else value.end()
    return "".join(pieces) + text[done:]


def _secret_variables() -> dict[str, str]:
    return {
        value: HIDDEN
        for name, value in os.environ.copy().items()
        # PWD is the shell's working folder, not a password.
        if len(value) >= _SHORTEST_GUESS and name != "PWD" and is_secret(name, value)
    }


@lru_cache(4096)
def _spellings(value: str) -> set[str]:
    """How a message may quote it: trimmed, escaped, in a URL, or a line at a time."""
    forms = {value.strip(), *(x for x in map(str.strip, value.splitlines()) if len(x) >= 8)}
    for text in (value, value.strip()):
        raw = text.encode(errors="replace")
        forms |= {repr(text)[1:-1], repr(raw)[2:-1], json.dumps(text)[1:-1]}
        forms |= {quote(raw), quote(raw, safe=""), quote_plus(raw)}
    return {form for form in forms if len(form) >= _SHORTEST_SECRET}


def _replace(text: str, shown: dict[str, str]) -> str:
    shown = {form: mark for value, mark in shown.items() for form in _spellings(value)} | shown
    for value in sorted((each for each in shown if each in text), key=len, reverse=True):
        pattern = re.escape(value)
        if len(value) < _SHORTEST_GUESS:  # A short one could be part of an innocent word.
            pattern = rf"(?<!\w){pattern}(?!\w)"
        text = re.sub(pattern, shown[value].replace("\\", r"\\"), text)
    return text
