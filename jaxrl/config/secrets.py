"""Keeping credentials out of stored configs, stored commands and messages."""

import re
from typing import Any

HIDDEN = "***"

# A name is judged by its last words, so `num_tokens` and `key_reward` are innocent.
_ALWAYS_SECRET = re.compile(
    r"(password|passwd|passphrase|(^|_)pwd"
    r"|(^|_)(api|access|secret|private|auth|account|licen[cs]e|wandb|subscription)_?key(_id)?"
    r"|(^|_)(api|access|auth|bearer|refresh|session)_?token|(^|_)client_?secret)$"
)
# With a number, these are more likely a part of the task: `secret: 7`, `token: 3`.
_SECRET_IF_TEXT = re.compile(r"(^|_)(token|secret|credentials?|auth|authorization|cookie)$")
_VOCABULARY = re.compile(r"(^|_)(pad|eos|bos|unk|mask|sep|cls|start|end|stop|player)_token$")

# A password may hold "/" or "@", but `host:5000/a@b` has none.
_URL_LOGIN = re.compile(r"(?<=://)(?:[^\s/:]{0,256}:(?!\d+/)(?:(?!://)\S){0,2048}|[^\s/]{1,2048})@")
_URL_PARAMETER = re.compile(r"(?i)([?&;](?:[\w-]{0,32}signature|sig|key)=)[^\s&;'\"]+")
_NAME = re.compile(r"""(?<![\w.-])(?:(--[\w-]+) +(?!-)|([\w.-]+)['"]?(?:=|: *))""")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|(?:Basic |Bearer )?[^\s'"]+""")
_KNOWN_TOKEN = re.compile(
    r"\b(?:(?:hf_|gh[pousr]_)[A-Za-z0-9]{30,}|(?:wandb_v1_|github_pat_|sk-)[\w-]{30,}"
    r"|AKIA[A-Z0-9]{16}\b|Bearer [\w.~+/=-]{12,})"
)


def is_secret(key: str, value: Any = "") -> bool:
    """Whether a setting of this name, dotted or not, and this value is a credential."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.' ]", "_", key).lower()
    if value is None or isinstance(value, bool):
        return False
    if _ALWAYS_SECRET.search(name):
        return True
    value = value.ravel().tolist() if hasattr(value, "ravel") else value
    items = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(item, int | float) for item in items) or _VOCABULARY.search(name):
        return False
    return bool(_SECRET_IF_TEXT.search(name))


def redact(text: str) -> str:
    """Drop URLs' logins and hide secrets' values. Give a command one argument at a time."""
    text = _URL_LOGIN.sub("", text)
    text = _URL_PARAMETER.sub(rf"\1{HIDDEN}", text)
    text = _KNOWN_TOKEN.sub(HIDDEN, text)
    pieces, done = [], 0
    for name in _NAME.finditer(text):
        value = _VALUE.match(text, name.end()) if name.start() >= done else None
        if value is None:
            continue
        number = re.fullmatch(r"-?[\d.]+[,}\]]*", value[0])
        if is_secret(name[1] or name[2], 0 if number else value[0]):
            # A lone `key=value` is one argument, whose value may hold spaces.
            whole_argument = name.start() == 0 and name[0].endswith("=")
            pieces += [text[done : value.start()], HIDDEN]
            done = len(text) if whole_argument else value.end()
    return "".join(pieces) + text[done:]
