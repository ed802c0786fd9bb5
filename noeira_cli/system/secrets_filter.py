"""Takes passwords and keys out of text that a run is about to keep."""

import os
import re
from pathlib import Path

from dotenv import dotenv_values

HIDDEN = "<hidden>"
_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|credentials?|(?:api|access|private|secret)[_-]?key)(?![a-z])"
_SHORTEST = 8
"""A shorter value would match ordinary text."""


def is_secret(name: str) -> bool:
    """Whether a variable or setting is named as secrets are."""
    return re.search(_SECRET_NAME, name, re.IGNORECASE) is not None


def without_secrets(text: str, assignments: bool = False) -> str:
    """Hide the values of secret variables, in the environment or in .env, passwords in URLs, and named secrets.

    With `assignments`, the text is a command whose words are separated by NUL, and values need no quotes.
    """
    in_file = dotenv_values(".env", encoding="latin-1") if Path(".env").is_file() else {}
    for name, value in [*os.environ.items(), *in_file.items()]:
        if value and len(value) >= _SHORTEST and is_secret(name):
            text = text.replace(value, HIDDEN)
    text = re.sub(r"(://[^/\s:@\0]*:)[^/\s@\0]+@", rf"\1{HIDDEN}@", text)
    text = re.sub(rf"(https?://)[^/\s:@\0]{{{_SHORTEST},}}@", rf"\1{HIDDEN}@", text)
    if assignments:
        named = rf"({_SECRET_NAME}[\w.-]*[=:]|(?:^|\0)--[\w-]*{_SECRET_NAME}[\w-]*\0)[^\0]+"
        return re.sub(named, rf"\1{HIDDEN}", text, flags=re.IGNORECASE)
    name, value = rf"{_SECRET_NAME}\w*", rf"[^\"'\s]{{{_SHORTEST},}}"
    # As in `key = "..."`, `key: str = "..."`, `{"key": "..."}` and `getenv("key", "...")`.
    quoted = rf"""({name}(?:["']\]?\s*[=:,]|\s*(?::\s*[\w| ]+)?=|\s*:)\s*(["'])){value}\2"""
    # As in a shell or in YAML. A value with no digit is taken for code, such as another variable's name.
    bare = rf"({name}(?:=|: +))(?=[\w+/=.-]*\d)[\w+/=.-]{{{_SHORTEST},}}(?![\w(\[.])"
    text = re.sub(quoted, rf"\1{HIDDEN}\2", text, flags=re.IGNORECASE)
    return re.sub(bare, rf"\1{HIDDEN}", text, flags=re.IGNORECASE)
