"""What the writer and the reader of a backup agree on. docs/formats.md describes the format."""

import tarfile

# Format 1 had each volume whole, in its session's folder.
FORMAT, READABLE_FORMATS = 2, (1, 2)
HEADER_NAME = "stockade-backup.json"
CHECKSUM_NAME = "sha256"
# The top of the archive: the data folder, the store, the pool's volumes, and the key to the credentials.
DATA, STORE, POOL, KEY = "data", "store", "pool", "credentials.key"
SPARSE_SUFFIX, SPARSE_COMMENT = ".sparse", "sparse"
CHUNK_BYTES = 1024 * 1024
ENDING_BYTES = 4 * tarfile.BLOCKSIZE


def ending(sha256: str) -> bytes:
    """The last member and tar's end mark. Their length is fixed, so they are checked before any parsing."""
    member, content = tarfile.TarInfo(CHECKSUM_NAME), f"{sha256}\n".encode()
    member.size, member.mode = len(content), 0o600
    return (member.tobuf(tarfile.USTAR_FORMAT) + content).ljust(ENDING_BYTES, b"\0")
