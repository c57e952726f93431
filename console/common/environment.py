"""Reading STOCKADE_* settings, with errors that name the variable."""

import os
import re
import secrets
from pathlib import Path
from urllib.parse import urlsplit

from django.core.exceptions import ImproperlyConfigured


def number(name: str, default: int, *, least: int = 1) -> int:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if not text.isdecimal() or int(text) < least:
        raise ImproperlyConfigured(f"{name} must be a whole number of at least {least}, not {text!r}.")
    return int(text)


def secret(name: str) -> str | None:
    text = os.environ.get(name, "").strip()
    if text and not re.fullmatch(r"[!-~]{32,}", text):
        raise ImproperlyConfigured(
            f"{name} must be at least 32 ASCII characters, with no space. `openssl rand -hex 32` makes one."
        )
    return text or None


def public_url() -> str:
    """The address that people and harnesses use: the TLS proxy's, or else the one that web listens on."""
    if url := os.environ.get("STOCKADE_PUBLIC_URL", "").strip().rstrip("/"):
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.path or parts.query:
            raise ImproperlyConfigured(
                f"STOCKADE_PUBLIC_URL must look like https://stockade.example.com, not {url!r}."
            )
        return url
    host = os.environ.get("STOCKADE_HOST") or "127.0.0.1"
    if host in ("0.0.0.0", "::"):
        host = "127.0.0.1"
    elif ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{number('STOCKADE_PORT', 8000)}"


def generated_key(path: Path) -> str:
    """Read a key, making it on first use. Processes that start together all get the same one."""
    if not path.exists():
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(secrets.token_hex(32))
            file.flush()
            os.fsync(file.fileno())
        try:
            os.link(draft, path)
        except FileExistsError:
            pass
        finally:
            draft.unlink()
    return path.read_text().strip()
