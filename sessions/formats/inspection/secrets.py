"""Finds what looks like a secret, and names its kind but never its value.

Each pattern opens with a literal, which `re` finds quickly, and its repeats are possessive or short, so no
text makes it slow.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice, pairwise

from sessions.formats.inspection.text import line_at

MAX_CANDIDATES = 5000
MAX_PER_PATTERN = 20


def _key(prefix: str, rest: str) -> re.Pattern[str]:
    # In a JSON string, a key at the start of a line follows the letter of `\n`.
    return re.compile(rf"{prefix}(?:(?<![\w-]{prefix})|(?<=\\[nrt]{prefix})|(?<=[ :]-{prefix})){rest}", re.A)


_FORMATS = [
    ("a private key", re.compile(r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----")),
    ("a private key", _key("PuTTY-User-Key-File-", r"\d:")),
    ("an age secret key", _key("AGE-SECRET-KEY-1", r"[A-Z0-9]{58}")),
    ("an AWS access key", _key("A[KS]IA", r"[A-Z0-9]{16}\b(?<!EXAMPLE)")),
    ("a GitHub token", _key("gh[pousr]_", r"[A-Za-z0-9]{36,}+")),
    ("a GitHub token", _key("github_pat_", r"\w{40,}+")),
    ("a GitLab token", _key("glpat-", r"[\w-]{20,}+")),
    ("an Anthropic API key", _key("sk-ant-", r"[\w-]{32,}+")),
    ("an OpenAI API key", _key("sk-", r"(?:(?:proj|svcacct|admin)-[\w-]{32,}+|[A-Za-z0-9]{32,}+)")),
    ("a Stripe key", re.compile(r"k_live_(?<=[sr]k_live_)[A-Za-z0-9]{20,}+")),
    ("a Slack token", _key("xox[abeprs]-", r"\d[A-Za-z0-9-]{20,}+")),
    ("a Slack webhook", re.compile(r"hooks\.slack\.com/services/T\w{6,14}/B\w{6,14}/\w{20,}+")),
    ("a Google API key", _key("AIza", r"[\w-]{35}(?![\w-])")),
    ("a Google OAuth secret", _key("GOCSPX-", r"[\w-]{24,}+")),
    ("a Hugging Face token", _key("hf_", r"[A-Za-z0-9]{34,}+")),
    ("an npm token", _key("npm_", r"[A-Za-z0-9]{36,}+")),
    ("a PyPI token", _key("pypi-AgE", r"[\w-]{50,}+")),
    ("a SendGrid key", _key(r"SG\.", r"[\w-]{22}\.[\w-]{43}")),
    ("a JSON Web Token", _key("eyJ", r"[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]{16,}+")),
]
_URL = re.compile(r"://[^\s/:@\"'<>]{0,128}+:([^\s/@\"'<>]{1,256}+)@[\w\[]")
_VALUE = r"([\w+/.~!@#$%^&*-]{16,512}+)(?![(\[])"
# These search a lower-case copy: ignoring case would cost them their literal.
_ASSIGNMENTS = [
    *(
        re.compile(
            rf"{word}[\w-]{{0,24}}+[\\\"'\] ]{{0,24}}+(?::=|=>|[:=])[ \t]{{0,8}}+b?\\?[\"']?{_VALUE}", re.A
        )
        for word in ("key", "secret", "token", "passw", "passphrase", "pwd", "credential", "auth")
    ),
    *(re.compile(rf"{scheme} {_VALUE}", re.A) for scheme in ("bearer", ": basic")),
]
# Any lookup table has keys. Only these kinds of key open something.
_SECRET_KEY = re.compile(
    r"(?:api|access|secret|private|account|signing|encryption|master|app|license)[_.-]?\Z"
)
_NOT_A_SECRET_NAME = re.compile(
    r"author(?!ization)|tokeniz|\w{0,24}[_-](?:id|url|uri|path|file|name|sha\d*)\b"
)
_PLACEHOLDER = re.compile(r"stockade_[0-9a-f]{32}(?![0-9A-Za-z])")
_DUMMY_PASSWORD = re.compile(
    r"[$%{\[*].*|x+|\.+|(?:your|my)?[_-]?(?:pass(?:w(?:or)?d)?|pwd?|secret|token)|changeme|redacted", re.I
)
_HEX = re.compile(r"[0-9a-fA-F-]{24,}")
_CLASSES = {
    **dict.fromkeys(range(ord("a"), ord("z") + 1), "a"),
    **dict.fromkeys(range(ord("A"), ord("Z") + 1), "A"),
    **dict.fromkeys(range(ord("0"), ord("9") + 1), "0"),
}
_WORDS = re.compile(r"[A-Z]?[a-z]{4,}|[A-Z]{4,}(?=_)|(?<=_)[A-Z]{4,}")


class TooManyCandidates(Exception):
    """The text holds more near misses than there is time to judge."""


def _is_random(value: str) -> bool:
    value = value[:64]
    if len(set(value)) < 9 or _PLACEHOLDER.match(value):
        return False
    if _HEX.fullmatch(value):
        return True
    classes = value.translate(_CLASSES)
    if "0" not in classes and sum(map(len, _WORDS.findall(value))) * 2 > len(value):
        return False
    alphanumeric = ("a", "A", "0")
    changes = sum(
        one != other and one in alphanumeric and other in alphanumeric and one + other != "Aa"
        for one, other in pairwise(classes)
    )
    return changes * 6 >= len(value)


def _is_assigned(found: re.Match[str], text: str) -> bool:
    lowered, start = found.string, found.start()
    if lowered.startswith("key", start) and not _SECRET_KEY.search(lowered, max(start - 12, 0), start):
        return False
    return not _NOT_A_SECRET_NAME.match(lowered, start) and _is_random(text[found.start(1) : found.end(1)])


def _is_password(found: re.Match[str], text: str) -> bool:
    return not (_DUMMY_PASSWORD.fullmatch(found[1]) or _PLACEHOLDER.fullmatch(found[1]))


def _is_varied(found: re.Match[str], text: str) -> bool:
    return len(set(found[0][-20:])) > 4


_Check = Callable[[re.Match[str], str], bool]
_RULES: list[tuple[str, re.Pattern[str], _Check]] = [
    *((kind, pattern, _is_varied) for kind, pattern in _FORMATS),
    ("a URL with a password", _URL, _is_password),
    *(("a long random value given to a secret's name", pattern, _is_assigned) for pattern in _ASSIGNMENTS),
]


def find_secrets(text: str) -> Iterator[tuple[int, str]]:
    """Yield a line and a kind, once for each line. Raises `TooManyCandidates` where it has to give up."""
    # `str.lower` makes some text longer, which would shift every offset after it.
    lowered = text.encode("ascii", "replace").lower().decode()
    lines = set()
    candidates = 0
    for kind, pattern, check in _RULES:
        subject = lowered if check is _is_assigned else text
        if not (first := pattern.search(subject)):
            continue
        offsets = []
        for found in islice(pattern.finditer(subject, first.start()), MAX_CANDIDATES + 1):
            candidates += 1
            if check(found, text):
                offsets.append(found.start())
            if len(offsets) == MAX_PER_PATTERN or candidates > MAX_CANDIDATES:
                break
        for line in (line_at(text, offset) for offset in offsets):
            if line not in lines:
                lines.add(line)
                yield line, kind
        if candidates > MAX_CANDIDATES:
            raise TooManyCandidates
        if len(lines) >= MAX_PER_PATTERN:
            return


def without_secrets(text: str) -> str:
    """For a name that a finding quotes."""
    for _, pattern in _FORMATS:
        text = pattern.sub("[secret]", text)
    return _URL.sub("://[secret]@", text)
