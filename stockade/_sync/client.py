# Written by scripts/unasync from stockade/_async/client.py.
"""The way in: sessions, uploads and artifacts."""

import os
import re
from pathlib import Path
from time import sleep
from typing import Any, Self, Unpack

from stockade import errors
from stockade._retries import Wait
from stockade._sync.session import Session
from stockade._sync.transport import Progress, Transport, chunks_of
from stockade.models import Artifact, Json, SessionInfo, SessionOptions

DEFAULT_URL = "http://127.0.0.1:8000"
UNENDED = ("queued", "starting", "running", "suspending", "suspended", "resuming", "stopping", "quarantined")
_ID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def _checked_id(text: str, thing: str) -> str:
    """It becomes part of a path."""
    if not _ID.fullmatch(text):
        raise errors.NotFound("not_found", f"{text[:100]!r} is not the id of {thing}.")
    return text


class Client:
    """By default it reads STOCKADE_URL, STOCKADE_TOKEN and, for an operator's token, STOCKADE_TENANT."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        tenant: str | None = None,
        retry_seconds: float = 60,
    ) -> None:
        url = (
            (url or os.environ.get("STOCKADE_URL") or DEFAULT_URL).strip().rstrip("/").removesuffix("/api/v1")
        )
        token = (token or os.environ.get("STOCKADE_TOKEN", "")).strip()
        if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?", url):
            raise errors.Invalid(
                "bad_url", f"STOCKADE_URL must be an address like {DEFAULT_URL}, with no path."
            )
        if not re.fullmatch(r"[!-~]+", token):
            advice = "Make one on the console's Tokens page or, as the operator, with `stockade token`."
            raise errors.Unauthenticated("token_required", f"Set STOCKADE_TOKEN to a token. {advice}")
        self.url, self.token = url, token
        self.tenant = tenant or os.environ.get("STOCKADE_TENANT") or None
        self._api = Transport(url, token, retry_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def close(self) -> None:
        self._api.close()

    def request(self, method: str, path: str, body: Json | None = None, **query: Any) -> Any:
        """Any route under /api/v1. A POST is tried again only if it cannot have been carried out."""
        return self._api.call(method, path, body=body, query=query, repeatable=method != "POST")

    def create_session(self, *, timeout: float | None = None, **options: Unpack[SessionOptions]) -> Session:
        """Returns once it runs, which may be after a wait in the queue. Past `timeout` it is deleted."""
        wait = Wait(timeout, "The session had not started")
        body = {**options, "wait_seconds": 0}
        reply = self._api.call("POST", "/sessions", body=body, query={"tenant": self.tenant})
        session = Session(self._api, SessionInfo.from_json(reply))
        try:
            session._settle(wait)
            if session.info.state != "running":
                why = session.info.reason_detail or f"It is {session.info.state}."
                raise errors.Unavailable(
                    session.info.reason or "start_failed", f"The session could not start. {why}"
                )
        except BaseException:
            # The caller never learns its id.
            session.delete()
            raise
        return session

    def sessions(
        self,
        *,
        name: str | None = None,
        labels: dict[str, str] | None = None,
        states: tuple[str, ...] = UNENDED,
    ) -> list[Session]:
        """Newest first."""
        pairs = [f"{key}={value}" for key, value in (labels or {}).items()]
        found = self._api.items("/sessions", name=name, label=pairs, state=states, tenant=self.tenant)
        return [Session(self._api, SessionInfo.from_json(each)) for each in found]

    def session(self, reference: str) -> Session:
        """By its id, its name, or the start of its id."""
        if _ID.fullmatch(reference):
            return Session(self._api, SessionInfo.from_json(self._api.call("GET", f"/sessions/{reference}")))
        found = self.sessions(name=reference) if reference else []
        if not found and re.fullmatch(r"[0-9a-f-]{4,}", reference):
            found = [each for each in self.sessions() if each.id.startswith(reference)]
        if len(found) > 1:
            ids = ", ".join(each.id for each in found[:5])
            raise errors.Conflict(
                "ambiguous", f"{len(found)} sessions match {reference!r}. Give an id: {ids}."
            )
        if not found:
            raise errors.NotFound("not_found", f"No session has the name or id {reference!r}.")
        return found[0]

    def upload(self, source: str | Path, *, unpack: bool = False) -> str:
        """Returns an id for a new session's `inputs`. `unpack` is for a zip or a tar."""
        query = {"name": Path(source).name, "unpack": unpack, "tenant": self.tenant}
        reply = self._api.call("POST", "/uploads", query=query, content=lambda: chunks_of(Path(source), None))
        return str(reply["id"])

    def artifacts(self, *, session: str | None = None, state: str | None = None) -> list[Artifact]:
        found = self._api.items("/artifacts", session=session, state=state, tenant=self.tenant)
        return [Artifact.from_json(each) for each in found]

    def artifact(self, artifact: Artifact | str) -> Artifact:
        key = _checked_id(artifact if isinstance(artifact, str) else artifact.id, "an artifact")
        return Artifact.from_json(self._api.call("GET", f"/artifacts/{key}"))

    def wait_for_approval(self, artifact: Artifact | str, *, timeout: float | None = None) -> Artifact:
        wait, pause = Wait(timeout, "Nobody had reviewed the artifact"), 0.1
        while (found := self.artifact(artifact)).state == "pending":
            sleep(pause := wait.next_poll(min(pause * 2, 5)))
        if found.state != "approved":
            raise errors.NotApproved(
                found.state, f"{found.path} was {found.state}. {found.decision_note or ''}".strip()
            )
        return found

    def download_artifact(
        self, artifact: Artifact | str, target: str | Path, *, progress: Progress | None = None
    ) -> None:
        """An approved one. Its bytes are checked against the digest that was reviewed."""
        found = self.artifact(artifact)
        self._api.save(f"/artifacts/{found.id}/content", {}, Path(target), progress, found.sha256)
