"""The settings that pass credential placeholders, and the owner's name, to a sandbox's tools."""

from typing import NamedTuple

# The guest agent sets the other tools' variables. These come from here, to reach old snapshots too.
_TRUST = dict.fromkeys(("CONDA_SSL_VERIFY", "MAMBA_SSL_VERIFY"), "/run/stockade/ca-certificates.crt")


class Placeholder(NamedTuple):
    variable: str
    text: str
    origins: list[str]
    username: str


def environment(placeholders: list[Placeholder]) -> dict[str, str]:
    """Each placeholder, and for git a helper that gives it as the password of its hosts."""
    env = _TRUST | {placeholder.variable: placeholder.text for placeholder in placeholders}
    # One for each origin, or git would send the first one's password with the last one's user name.
    logins = {origin: each for each in sorted(placeholders, reverse=True) for origin in each.origins}
    settings = [
        (f"credential.{origin}.{key}", value)
        for origin, placeholder in logins.items()
        for key, value in (
            ("username", placeholder.username),
            ("helper", f"!echo password={placeholder.text}; :"),
        )
    ]
    for number, (key, value) in enumerate(settings):
        env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return env | ({"GIT_CONFIG_COUNT": str(len(settings))} if settings else {})


def git_identity(username: str) -> str:
    """As the text of a git configuration file. Stockade knows no address, unless the name is one."""
    address = username if "@" in username else f"{username}@stockade.invalid"
    return f"[user]\n\tname = {_quoted(username)}\n\temail = {_quoted(address)}\n"


def _quoted(value: str) -> str:
    printable = "".join(filter(str.isprintable, value))
    return '"' + printable.replace("\\", "\\\\").replace('"', '\\"') + '"'
