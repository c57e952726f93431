"""Installing programs from conda-forge, through the host's mirror of it. None of their code runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from runtimes.base.tools import SetupError, without_credentials

CHANNEL = "conda-forge"
# A later one overrides an earlier.
CONDA_SETTINGS = ("/etc/conda/.condarc", "/etc/conda/condarc", "~/.config/conda/.condarc", "~/.condarc")
CONDA_SECONDS = 900


def conda_channel() -> str:
    """The URL of the host's mirror of conda-forge, if it has one, and otherwise the channel's name."""
    settings: dict[str, Any] = {}
    try:
        for path in filter(Path.is_file, (Path(name).expanduser() for name in CONDA_SETTINGS)):
            settings |= yaml.safe_load(path.read_text()) or {}
        mirror = (settings.get("custom_channels") or {}).get(CHANNEL) or settings.get("channel_alias")
        return f"{mirror.rstrip('/').removesuffix(f'/{CHANNEL}')}/{CHANNEL}" if mirror else CHANNEL
    except (yaml.YAMLError, ValueError, TypeError, AttributeError):
        # The parser's message would quote a line, which may hold a token.
        raise SetupError("The host's .condarc is not a valid file of conda's settings.") from None


async def install(specs: Sequence[str], prefix: Path, cache: Path, *, runs_at: str | None = None) -> None:
    # Here, since the node and web import this module, and would each pay for the library's memory.
    import rattler

    channel, client = conda_channel(), rattler.Client.default_client(timeout=CONDA_SECONDS)
    try:
        records = await rattler.solve(
            [channel],
            list(specs),
            gateway=rattler.Gateway(cache / "index", client=client),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        if unchecked := [record.file_name for record in records if not record.sha256]:
            raise SetupError(f"The channel gives no SHA-256 for {unchecked[0]}.")
        await rattler.install(
            records,
            prefix,
            cache / "packages",
            client=client,
            execute_link_scripts=False,
            show_progress=False,
            alternative_target_prefix=runs_at,
        )
    # Its errors have no common base.
    except Exception as error:
        cause = without_credentials(str(error))
        raise SetupError(f"Could not download {', '.join(specs)} from {CHANNEL}:\n  {cause}") from None
