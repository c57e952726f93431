"""The installation's CA. The gateway terminates TLS with it for the hosts that it inspects, and no others."""

import os
import ssl
import time
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from runtimes.base import syscalls
from runtimes.base.durable import sync_path
from runtimes.base.hosts import is_address

# A program that has loaded it may sleep in a snapshot for months, so it is not replaced lightly.
CA_LIFETIME = timedelta(days=20 * 365)
HOST_LIFETIME = timedelta(days=30)
_SECONDS_A_DAY = 24 * 3600

Key = ec.EllipticCurvePrivateKey


def _named(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _builder(subject: x509.Name, key: Key, lifetime: timedelta, *, is_ca: bool) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(True, False, False, False, False, is_ca, is_ca, False, False)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + lifetime)
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _pem(key: Key, certificate: x509.Certificate) -> bytes:
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return private + certificate.public_bytes(Encoding.PEM)


def _new_authority() -> str:
    key, name = ec.generate_private_key(ec.SECP256R1()), _named(f"Stockade gateway {os.urandom(4).hex()}")
    certificate = _builder(name, key, CA_LIFETIME, is_ca=True).issuer_name(name).sign(key, hashes.SHA256())
    return _pem(key, certificate).decode()


def fingerprint_of(pem: str) -> str:
    return x509.load_pem_x509_certificate(pem.encode()).fingerprint(hashes.SHA256()).hex()


class Authority:
    def __init__(self, path: Path) -> None:
        self._path = path
        if not path.exists():
            self._write(_new_authority())
        self._load()

    def replace(self, pem: str) -> None:
        self._write(pem)
        self._load()

    def _write(self, pem: str) -> None:
        draft = self._path.with_suffix(".new")
        draft.touch(0o600)
        draft.write_text(pem)
        sync_path(draft)
        draft.replace(self._path)
        sync_path(self._path.parent)

    def _load(self) -> None:
        self.pem = self._path.read_text()
        key = load_pem_private_key(self.pem.encode(), None)
        assert isinstance(key, Key)
        self._key, self._certificate = key, x509.load_pem_x509_certificate(self.pem.encode())
        self.certificate = self._certificate.public_bytes(Encoding.PEM).decode()
        self.fingerprint = fingerprint_of(self.pem)
        self._contexts = lru_cache(maxsize=512)(self._new_context)

    def context_for(self, host: str, *, http2: bool = False) -> ssl.SSLContext:
        """It accepts both versions of HTTP. `http2` says which it chooses for a client that offers both."""
        # By the day, or a node that ran for a month would serve expired certificates.
        return self._contexts(host, int(time.time() // _SECONDS_A_DAY), http2)

    def _new_context(self, host: str, day: int, http2: bool) -> ssl.SSLContext:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.IPAddress(ip_address(host)) if is_address(host) else x509.DNSName(host)
        certificate = (
            _builder(_named(host[-64:]), key, HOST_LIFETIME, is_ca=False)
            .issuer_name(self._certificate.subject)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False
            )
            .sign(self._key, hashes.SHA256())
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1", "h2"])
        # `ssl` loads a key only from a file, and this one need never be on disk.
        with open(syscalls.memfd_create("certificate"), "wb", buffering=0) as file:
            file.write(_pem(key, certificate))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context
