"""`stockade keys`: what web, workers and nodes on different machines need in order to trust each other."""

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
    try:
        if arguments.add:
            _add_node(folder, folder / "nodes" / str(names[0].value), names)
        else:
            _issue_all(folder, names)
    except OSError as error:
        raise SetupError(f"Cannot use {error.filename}: {error.strerror}.") from None


def _issue_all(folder: Path, names: list[x509.GeneralName]) -> None:
    """Under a new CA, which revokes every earlier certificate."""
    shared, ca_key = _shared_keys(folder / "console"), ec.generate_private_key(ec.SECP256R1())
    added = {path.parent: _names_in(path) for path in sorted(folder.glob(f"nodes/*/{tls.CERTIFICATE}"))}
    signing_only = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    ca = _certificate(_CA_NAME, ca_key, ca_key, x509.BasicConstraints(ca=True, path_length=0), signing_only)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _write(folder / "ca", {tls.CA: ca, tls.KEY: _pem(ca_key)})
    for place, its_names in ({folder / "node": names} | added).items():
        _write(place, _node_files(ca, ca_key, its_names))
    client = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
    _write(folder / "console", _files("console", ca, ca_key, client) | shared)
    say(f"Give {folder / 'node'} to the node, and {folder / 'console'} to every web and worker.")
    for place in added:
        say(f"Give {place} to its node again.")
    say(f"Keep {folder / 'ca'} to yourself. With it, --add certifies more nodes.")
    say(f"The certificates last until {datetime.now(UTC) + VALIDITY:%Y-%m-%d}. Run this again to renew them.")


def _add_node(folder: Path, place: Path, names: list[x509.GeneralName]) -> None:
    try:
        ca = (folder / "ca" / tls.CA).read_bytes()
        ca_key = serialization.load_pem_private_key((folder / "ca" / tls.KEY).read_bytes(), None)
    except (FileNotFoundError, ValueError):
        ca_key = None
    if not isinstance(ca_key, ec.EllipticCurvePrivateKey):
        raise SetupError(
            f"{folder / 'ca'} has no CA to sign with. Run this without --add, and hand out all that it makes."
        )
    place.parent.mkdir(mode=0o700, exist_ok=True)
    _write(place, _node_files(ca, ca_key, names))
    say(f"Give {place} to the new node.")


def _names_in(path: Path) -> list[x509.GeneralName]:
    try:
        extensions = x509.load_pem_x509_certificate(path.read_bytes()).extensions
        return list(extensions.get_extension_for_class(x509.SubjectAlternativeName).value)
    except (ValueError, x509.ExtensionNotFound):
        raise SetupError(f"{path} is not a node's certificate. Remove its folder.") from None


def _node_files(
    ca: bytes, ca_key: ec.EllipticCurvePrivateKey, names: list[x509.GeneralName]
) -> dict[str, bytes]:
    # It is good for this side alone, so it cannot be used to give a node orders.
    server = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return _files("node", ca, ca_key, server, x509.SubjectAlternativeName(names))


def _files(
    side: str, ca: bytes, ca_key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
) -> dict[str, bytes]:
    key = ec.generate_private_key(ec.SECP256R1())
    return {tls.CA: ca, tls.CERTIFICATE: _certificate(side, key, ca_key, *extensions), tls.KEY: _pem(key)}


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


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


def _write(folder: Path, files: dict[str, bytes]) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    for name, content in files.items():
        with open(folder / name, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(content)
