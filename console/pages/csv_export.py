"""Streamed CSV downloads, which stop if the caller loses access."""

import csv
import io
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from django.db.models import Model, QuerySet
from django.http import HttpRequest, StreamingHttpResponse
from django.utils.http import content_disposition_header

from console.common import revocation, threads
from console.common.streaming import StreamAborted
from runtimes.terminal.safe_text import label
from sessions.core.actors import Actor
from sessions.core.errors import Refusal

Row = TypeVar("Row", bound=Model)

ROWS_PER_CHUNK = 2000
# A spreadsheet runs a cell that starts with one of these. Some also take the full-width forms.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def _safe_cell(value: Any) -> Any:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%dT%H:%M:%SZ}"
    if not isinstance(value, str):
        return value
    text = label(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _lines(rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    # Quoted, or a spreadsheet that splits at semicolons could start a cell in the middle of a text.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [_safe_cell(value) for value in row] for row in rows
    )
    return text.getvalue().encode()


def csv_download(
    request: HttpRequest,
    name: str,
    rows_for: Callable[[Actor], QuerySet[Row]],
    columns: dict[str, Callable[[Row], Any]],
) -> StreamingHttpResponse:
    """Oldest row first. `rows_for` is called for each chunk, so that access is checked again."""
    identify = revocation.identify(request)

    def chunk_after(key: int) -> tuple[bytes, int | None]:
        rows = list(rows_for(identify()).filter(pk__gt=key).order_by("pk")[:ROWS_PER_CHUNK])
        lines = _lines([read(row) for read in columns.values()] for row in rows)
        return lines, rows[-1].pk if len(rows) == ROWS_PER_CHUNK else None

    # Read before the status is sent, so that a refusal can still be a page.
    first, first_key = chunk_after(0)

    async def body() -> AsyncIterator[bytes]:
        yield _lines([list(columns)]) + first
        key = first_key
        while key is not None:
            try:
                lines, key = await threads.in_thread(partial(chunk_after, key))
            except Refusal:
                raise StreamAborted from None
            yield lines

    response = StreamingHttpResponse(body(), content_type="text/csv; charset=utf-8")
    response["Content-Disposition"] = str(content_disposition_header(True, name))
    return response
