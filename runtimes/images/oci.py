"""Fetching an image with skopeo, and checking what came against its digests."""

import base64
import hashlib
import json
import os
import platform
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runtimes.base.tools import Progress, SetupError, run_tool
from runtimes.images.digest_store import DIGEST

FILE_TRANSPORTS = ("oci:", "oci-archive:", "docker-archive:")
TRANSPORTS = ("docker://", "docker-daemon:", *FILE_TRANSPORTS)
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
SIGNATURE_POLICY = Path("/etc/containers/policy.json")
MAX_JSON_BYTES = 4 * 2**20
MAX_LAYERS = 256


@dataclass(frozen=True)
class Source:
    reference: str
    username: str = ""
    password: str = field(default="", repr=False)
    authfile: str = ""
    insecure: bool = False
    engine: str = ""

    def __post_init__(self) -> None:
        if not self.reference.startswith(TRANSPORTS):
            raise SetupError(
                f"A source starts with one of {', '.join(TRANSPORTS)} "
                "as in docker://registry.example.com/team/tools:1.0 or oci-archive:tools.tar."
            )
        _, pinned, pin = self.reference.partition("@")
        if pinned and not DIGEST.fullmatch(pin) and not self.reference.startswith(FILE_TRANSPORTS):
            raise SetupError("Only sha256: and 64 hex digits may follow @. For a login, use --username.")
        if self.username and not self.reference.startswith("docker://"):
            raise SetupError("--username is for a docker:// source.")


@dataclass(frozen=True)
class Fetched:
    manifest_digest: str
    layers: list[Path]
    variables: list[str]


def own_architecture() -> str:
    return ARCHITECTURES.get(platform.machine(), platform.machine())


def fetch(source: Source, scratch: Path, progress: Progress) -> Fetched:
    """skopeo refuses a manifest that does not match the reference's `@sha256:` pin."""
    architecture = own_architecture()
    general = ["--override-os=linux", f"--override-arch={architecture}", f"--tmpdir={scratch}"]
    if not SIGNATURE_POLICY.exists():
        general.append("--insecure-policy")
    progress(f"Fetching {source.reference}")
    folder = scratch / "fetched"
    argv = ["skopeo", *general, "copy", "--quiet", *_options(source, scratch), source.reference]
    run_tool([*argv, f"dir:{folder}"], purpose=f"fetch {source.reference}")
    return read_folder(folder)


def read_folder(folder: Path) -> Fetched:
    """It has `manifest.json`, and each blob under the hex digits of its digest."""
    try:
        return _read(folder, own_architecture())
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise SetupError(f"It is not an OCI image, or a Docker one of schema 2: {error!r:.200}") from error


def _options(source: Source, scratch: Path) -> list[str]:
    if source.reference.startswith("docker-daemon:") and source.engine:
        return [f"--src-daemon-host={source.engine}"]
    if not source.reference.startswith("docker://"):
        return []
    options, authfile = [f"--src-tls-verify={str(not source.insecure).lower()}"], source.authfile
    if source.username:
        # By file, since any user can read a password on a command line.
        registry = source.reference.removeprefix("docker://").partition("/")[0]
        login = base64.b64encode(f"{source.username}:{source.password}".encode()).decode()
        authfile = str(scratch / "auth.json")
        Path(authfile).write_text(json.dumps({"auths": {registry: {"auth": login}}}))
    if authfile:
        options.append(f"--src-authfile={authfile}")
    if extra_ca := os.environ.get("STOCKADE_EXTRA_CA"):
        (scratch / "certificates").mkdir()
        shutil.copyfile(extra_ca, scratch / "certificates/ca.crt")
        options.append(f"--src-cert-dir={scratch / 'certificates'}")
    return options


def _read(folder: Path, architecture: str) -> Fetched:
    manifest = _json_in(folder / "manifest.json")
    configuration = _json_in(_verified(folder, manifest["config"]["digest"]))
    made_for = f"{configuration['os']}/{configuration['architecture']}"
    if made_for != f"linux/{architecture}":
        raise SetupError(f"The image is for {made_for[:50]!r}, and this host runs linux/{architecture}.")
    if len(manifest["layers"]) > MAX_LAYERS:
        raise SetupError(f"The image has more than {MAX_LAYERS} layers.")
    layers = [_verified(folder, layer["digest"]) for layer in manifest["layers"]]
    variables = [str(each) for each in (configuration.get("config") or {}).get("Env") or []]
    return Fetched(_digest_of(folder / "manifest.json"), layers, variables)


def _json_in(path: Path) -> Any:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise SetupError(f"The image's manifest or configuration has more than {MAX_JSON_BYTES} bytes.")
    return json.loads(path.read_bytes())


def _digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def _verified(folder: Path, digest: str) -> Path:
    found = DIGEST.fullmatch(digest)
    if not found or not (folder / found[1]).is_file() or _digest_of(folder / found[1]) != digest:
        raise SetupError(f"The image's part {digest[:80]!r} is missing, or does not match its digest.")
    return folder / found[1]
