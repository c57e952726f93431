"""Archives made to order, and the two ways to read one."""

import io
import stat
import tarfile
import zipfile

from sessions.formats.archives.entries import Limits
from sessions.formats.archives.reader import read_files


def zip_entry(name, mode=stat.S_IFREG | 0o644, **fields):
    info = zipfile.ZipInfo(name)
    info.external_attr = mode << 16
    for field, value in fields.items():
        setattr(info, field, value)
    return info


def zip_of(files, method=zipfile.ZIP_DEFLATED):
    made = io.BytesIO()
    with zipfile.ZipFile(made, "w") as archive:
        for name, content in files.items():
            archive.writestr(zip_entry(name) if isinstance(name, str) else name, content, method)
    return made.getvalue()


def zip_with_raw_name(raw, **fields):
    """As Windows makes it: the name in some code page, and no flag."""
    stand_in = "Q" * len(raw)
    return zip_of({zip_entry(stand_in, 0, create_system=0, **fields): b"x"}).replace(stand_in.encode(), raw)


def tar_entry(name, **fields):
    info = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(info, field, value)
    return info


def link(name, target):
    return tar_entry(name, type=tarfile.SYMTYPE, linkname=target)


def tar_of(files, **options):
    made = io.BytesIO()
    with tarfile.open(fileobj=made, mode="w", **options) as archive:
        for name, content in files.items():
            info = tar_entry(name) if isinstance(name, str) else name
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return made.getvalue()


def unpack(data, name_encoding=None, **limits):
    files = read_files(io.BytesIO(data), Limits(**limits), name_encoding)
    return {file.path: b"".join(file.chunks) for file in files}


def send(client, content, name="project.zip", headers=None, **query):
    return client.post("/uploads", params={"name": name} | query, content=content, headers=headers)


def upload(client, content, name="project.zip", **query):
    response = send(client, content, name, **query)
    assert response.status_code == 201, response.text
    return response.json()


def paths(made):
    return [file["path"] for file in made["files"]]
