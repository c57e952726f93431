"""What the writer and the reader of a backup agree on. docs/formats.md describes the format."""

import re
import tarfile

# Format 1 had each volume whole, in its session's folder. Format 3 is only for PostgreSQL or a bucket.
FORMAT, SERVICES_FORMAT, READABLE_FORMATS = 2, 3, (1, 2, 3)
HEADER_NAME = "stockade-backup.json"
CHECKSUM_NAME = "sha256"
# The top of the archive: the data folder, the store, the pool's volumes, and the key to the credentials.
DATA, STORE, POOL, KEY = "data", "store", "pool", "credentials.key"
SQLITE = f"{DATA}/stockade.sqlite3"
# In format 3: pg_dump's file, the list of what its rows need from the bucket, and those objects.
DUMP, INVENTORY, OBJECTS = "database.dump", "inventory", "objects"
OBJECT_NAME = re.compile(
    rf"{OBJECTS}/(v1/[0-9]+/[0-9a-f]{{2}}/[0-9a-f]{{64}}|states/v1/[0-9a-f]{{32}}/[0-9a-z][0-9a-z.]{{0,63}})"
)
SPARSE_SUFFIX, SPARSE_COMMENT = ".sparse", "sparse"
CHUNK_BYTES = 1024 * 1024
ENDING_BYTES = 4 * tarfile.BLOCKSIZE


def ending(sha256: str) -> bytes:
    """The last member and tar's end mark. Their length is fixed, so they are checked before any parsing."""
    member, content = tarfile.TarInfo(CHECKSUM_NAME), f"{sha256}\n".encode()
    member.size, member.mode = len(content), 0o600
    return (member.tobuf(tarfile.USTAR_FORMAT) + content).ljust(ENDING_BYTES, b"\0")
