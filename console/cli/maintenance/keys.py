"""`stockade keys`: what web, workers and a node on different machines need in order to trust each other."""

import ipaddress
import os
import re
import secrets
from argparse import Namespace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.fernet import Fernet
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from console.cli.output import say
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from runtimes.protocol import tls

VALIDITY = timedelta(days=3 * 365)
_HOST_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", re.IGNORECASE)
_CA_NAME = "Stockade node CA"


def run(arguments: Namespace) -> None:
    folder, names = Path(arguments.folder), [_name(text) for text in arguments.node_names]
    ca_key = ec.generate_private_key(ec.SECP256R1())
    signing_only = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    ca = _certificate(_CA_NAME, ca_key, ca_key, x509.BasicConstraints(ca=True, path_length=0), signing_only)
    # Each is good for one side alone, so the node's cannot be used to give it orders.
    sides: dict[str, list[x509.ExtensionType]] = {
        "node": [
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            x509.SubjectAlternativeName(names),
        ],
        "console": [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])],
    }
    try:
        shared = _shared_keys(folder / "console")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for side, extensions in sides.items():
            key = ec.generate_private_key(ec.SECP256R1())
            pem = key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
            files = {tls.CA: ca, tls.CERTIFICATE: _certificate(side, key, ca_key, *extensions), tls.KEY: pem}
            for name, content in (files | (shared if side == "console" else {})).items():
                _write(folder / side / name, content)
    except OSError as error:
        raise SetupError(f"Cannot use {error.filename}: {error.strerror}.") from None
    say(f"Give {folder / 'node'} to the node, and {folder / 'console'} to every web and worker.")
    say(f"The certificates last until {datetime.now(UTC) + VALIDITY:%Y-%m-%d}. Run this again to renew them.")


def _name(text: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(text))
    except ValueError:
        if not _HOST_NAME.fullmatch(text):
            raise SetupError(
                f"{text!r} is not a host name or address. Give it without a scheme or a port."
            ) from None
        return x509.DNSName(text)


def _shared_keys(folder: Path) -> dict[str, bytes]:
    """The keys that `folder` lacks. Existing keys are reused, or stored credentials would be lost."""
    data, found = Layout.from_environment().data, {}
    for name, variable, new in (
        ("secret.key", "STOCKADE_SECRET_KEY_FILE", secrets.token_hex(32).encode()),
        ("credentials.key", "STOCKADE_KEY_FILE", Fernet.generate_key() + b"\n"),
    ):
        if not (folder / name).exists():
            own = Path(os.environ.get(variable) or data / name)
            found[name] = own.read_bytes() if own.exists() else new
            say(f"{name} is a copy of {own}" if own.exists() else f"{name} is new")
    return found


def _certificate(
    name: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey, *more: x509.ExtensionType
) -> bytes:
    now = datetime.now(UTC)
    subject, issuer = (
        x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, each)]) for each in (name, _CA_NAME)
    )
    builder = x509.CertificateBuilder(
        issuer,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        now - timedelta(hours=1),
        now + VALIDITY,
    )
    for extension in more:
        builder = builder.add_extension(
            extension, critical=not isinstance(extension, x509.SubjectAlternativeName)
        )
    return builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
