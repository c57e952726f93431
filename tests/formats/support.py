import io
import random
import string
import tarfile
import zipfile

import pytest
from PIL import Image

from sessions.formats.inspection.findings import inspect
from sessions.formats.inspection.previews import diff, preview

IMAGE_FORMATS = ["PNG", "JPEG", "GIF", "WEBP", "BMP"]
_GERMAN = "Name;Betrag\r\nMüller;1,50 €\r\nGröße;2,00 €\r\n"
SAVED_TEXTS = {
    **dict.fromkeys(["utf-8", "utf-16-le", "utf-16-be", "cp1252"], _GERMAN),
    "cp1250": "miasto;opis\r\nŁódź;największe zakłady\r\nGdańsk;część wybrzeża\r\n",
    "cp1251": "имя;город\r\nЮлия;Москва\r\n",
    "cp1253": "όνομα;πόλη\r\nΜαρία;Αθήνα\r\n",  # noqa: RUF001
    "cp932": "名前;住所\r\n山田さん;東京都の予定表\r\n",
    "gbk": "姓名;城市\r\n张三;北京市的用户\r\n",
    "cp950": "姓名;城市\r\n張三;臺北市的使用者\r\n",
    "cp949": "이름;도시\r\n김민수;서울특별시\r\n",
}


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def report(path, content, executable=False):
    data = as_bytes(content)
    return inspect(path, io.BytesIO(data), len(data), executable=executable)


def kinds(path, content, executable=False):
    return {finding.kind for finding in report(path, content, executable).findings}


def details(path, content):
    return " ".join(finding.detail for finding in report(path, content).findings)


def view(path, content, **options):
    data = as_bytes(content)
    return preview(path, io.BytesIO(data), len(data), **options)


def pages(path, content, **options):
    found = [view(path, content, **options)]
    while found[-1]["has_more"]:
        found.append(view(path, content, page=len(found) + 1, **options))
    return found


def compare(old, new):
    old, new = as_bytes(old), as_bytes(new)
    return diff(io.BytesIO(old), len(old), io.BytesIO(new), len(new))


def notes(result):
    return " ".join(result["notes"])


def noise(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


def image(form="PNG", size=(30, 20), mode="RGB", color="red", **options):
    out = io.BytesIO()
    Image.new(mode, size, color).save(out, form, **options)
    return out.getvalue()


def animation(form):
    return image(form, save_all=True, append_images=[Image.new("RGB", (30, 20), "blue")])


def zipped(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return out.getvalue()


def tarred(members, links=()):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        for name, target in links:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
    return out.getvalue()


class Huge(io.RawIOBase):
    """Ten GiB of `filler` between a head and a tail. It counts what is read of it."""

    size = 10 * 1024**3

    def __init__(self, head=b"", filler=b"\0", tail=b""):
        self.head, self.filler, self.tail = head, filler, tail
        self.at = self.bytes_read = 0

    def seek(self, offset, whence=0):
        self.at = offset + (0, self.at, self.size)[whence]
        return self.at

    def tell(self):
        return self.at

    def read(self, count=-1):
        count = max(min(self.size if count < 0 else count, self.size - self.at), 0)
        self.bytes_read += count
        if count > 64 * 1024**2:
            pytest.fail(f"One read asked for {count} bytes.")
        start, self.at = self.at, self.at + count
        head = self.head[start : self.at]
        tail_at = self.size - len(self.tail)
        tail = self.tail[max(start - tail_at, 0) : max(self.at - tail_at, 0)]
        return head + self.filler * (count - len(head) - len(tail)) + tail
