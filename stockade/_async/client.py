"""The way in: sessions, checkpoints, templates, credentials, uploads, artifacts and webhooks."""

import os
import re
from asyncio import sleep
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self, Unpack

from stockade import errors
from stockade._async.session import AsyncSession
from stockade._async.transport import AsyncTransport, Progress, chunks_of
from stockade._references import ID, checked_id, credential_path, image_path, template_path, webhook_path
from stockade._retries import POLL_SECONDS, Wait
from stockade.models import (
    Artifact,
    BuildOptions,
    Checkpoint,
    Credential,
    CredentialFields,
    Delivery,
    Denial,
    Image,
    Json,
    Rule,
    SessionInfo,
    SessionOptions,
    Template,
    Webhook,
)

DEFAULT_URL = "http://127.0.0.1:8000"
UNENDED = ("queued", "starting", "running", "suspending", "suspended", "resuming", "stopping", "quarantined")


class AsyncClient:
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
        self._api = AsyncTransport(url, token, retry_seconds)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._api.aclose()

    async def request(self, method: str, path: str, body: Json | None = None, **query: Any) -> Any:
        """Any route under /api/v1. A POST is tried again only if it cannot have been carried out."""
        return await self._api.call(method, path, body=body, query=query, repeatable=method != "POST")

    async def create_session(
        self, *, timeout: float | None = None, **options: Unpack[SessionOptions]
    ) -> AsyncSession:
        """Returns once it runs, which may be after a wait in the queue. Past `timeout` it is deleted."""
        wait = Wait(timeout, "The session had not started")
        body = {**options, "wait_seconds": 0}
        if checkpoint := options.get("checkpoint"):
            body["checkpoint"] = checked_id(checkpoint, "a checkpoint")
        reply = await self._api.call("POST", "/sessions", body=body, query={"tenant": self.tenant})
        session = AsyncSession(self._api, SessionInfo.from_json(reply))
        try:
            await session._settle(wait)
            if session.info.state != "running":
                why = session.info.reason_detail or f"It is {session.info.state}."
                raise errors.Unavailable(
                    session.info.reason or "start_failed", f"The session could not start. {why}"
                )
        except BaseException:
            # The caller never learns its id.
            await session.delete()
            raise
        return session

    async def sessions(
        self,
        *,
        name: str | None = None,
        labels: dict[str, str] | None = None,
        states: tuple[str, ...] = UNENDED,
    ) -> list[AsyncSession]:
        """Newest first."""
        pairs = [f"{key}={value}" for key, value in (labels or {}).items()]
        found = await self._api.items("/sessions", name=name, label=pairs, state=states, tenant=self.tenant)
        return [AsyncSession(self._api, SessionInfo.from_json(each)) for each in found]

    async def session(self, reference: str) -> AsyncSession:
        """By its id, its name, or the start of its id."""
        if ID.fullmatch(reference):
            return AsyncSession(
                self._api, SessionInfo.from_json(await self._api.call("GET", f"/sessions/{reference}"))
            )
        found = await self.sessions(name=reference) if reference else []
        if not found and re.fullmatch(r"[0-9a-f-]{4,}", reference):
            found = [each for each in await self.sessions() if each.id.startswith(reference)]
        if len(found) > 1:
            ids = ", ".join(each.id for each in found[:5])
            raise errors.Conflict(
                "ambiguous", f"{len(found)} sessions match {reference!r}. Give an id: {ids}."
            )
        if not found:
            raise errors.NotFound("not_found", f"No session has the name or id {reference!r}.")
        return found[0]

    async def checkpoint(self, checkpoint_id: str) -> Checkpoint:
        key = checked_id(checkpoint_id, "a checkpoint")
        return Checkpoint.from_json(await self._api.call("GET", f"/checkpoints/{key}"))

    async def delete_checkpoint(self, checkpoint: Checkpoint | str) -> None:
        await self._api.call("DELETE", f"/checkpoints/{checked_id(checkpoint, 'a checkpoint')}")

    async def _template(self, method: str, path: str, body: Json | None = None, **query: Any) -> Template:
        reply = await self._api.call(method, path, body=body, query={"tenant": self.tenant, **query})
        return Template.from_json(reply)

    async def create_template(self, name: str, checkpoint: Checkpoint | str) -> Template:
        """It outlives the checkpoint's session, and replaces your template of that name."""
        body = {"name": name, "checkpoint": checked_id(checkpoint, "a checkpoint")}
        return await self._template("POST", "/templates", body)

    async def start_build(
        self, name: str, steps: Sequence[str | Json], **options: Unpack[BuildOptions]
    ) -> Template:
        """Begin to build a template. A step is a command for bash, or a step's fields."""
        fields = [{"command": step} if isinstance(step, str) else step for step in steps]
        body = {"name": name, "steps": fields, **options, "wait_seconds": 0}
        return await self._template("POST", "/templates", body)

    async def build_log(self, template: Template | str) -> AsyncIterator[str]:
        """Each line of its build, from the start, until the build has ended."""
        path, offset = f"{template_path(await self.template(template))}/log", 0
        while True:
            query = {"tenant": self.tenant, "offset": offset, "wait_seconds": POLL_SECONDS}
            reply = await self._api.call("GET", path, query=query)
            for line in reply["lines"]:
                yield line
            if reply["state"] != "building" and not reply["lines"]:
                return
            offset = reply["next"]

    async def wait_for_build(self, template: Template | str, *, timeout: float | None = None) -> Template:
        """A failed build raises Conflict."""
        wait, found = Wait(timeout, "The template was still being built"), await self.template(template)
        while found.state == "building":
            found = await self._template("GET", template_path(found), wait_seconds=wait.next_poll())
        if found.state != "ready":
            raise errors.Conflict(found.reason or "build_failed", f"The build failed. {found.reason_detail}")
        return found

    async def build_template(
        self, name: str, steps: Sequence[str | Json], **options: Unpack[BuildOptions]
    ) -> Template:
        """Start a build and wait for its end."""
        return await self.wait_for_build(await self.start_build(name, steps, **options))

    async def templates(self) -> list[Template]:
        return list(map(Template.from_json, await self._api.items("/templates", tenant=self.tenant)))

    async def template(self, template: Template | str) -> Template:
        """By its id, or the newest version of a name."""
        return await self._template("GET", template_path(template))

    async def share_template(self, template: Template | str, shared: bool = True) -> Template:
        """For a manager. Once a name has been used twice, this needs the id of the version."""
        return await self._template("PATCH", template_path(template), {"shared": shared})

    async def delete_template(self, template: Template | str) -> None:
        """A name deletes every version. It cancels a build, and harms no session."""
        await self._api.call("DELETE", template_path(template), query={"tenant": self.tenant})

    async def images(self) -> list[Image]:
        """The installation's, and then the tenant's own."""
        return list(map(Image.from_json, await self._api.items("/images", tenant=self.tenant)))

    async def start_import(self, name: str, source: str, *, credential: str | None = None) -> Image:
        """For a manager. `source` is `docker://HOST/NAME:TAG`, and needs egress rules for its hosts."""
        body = {"name": name, "source": source, "credential": credential}
        return Image.from_json(
            await self._api.call("POST", "/images", body=body, query={"tenant": self.tenant})
        )

    async def wait_for_import(self, image: Image | str, *, timeout: float | None = None) -> Image:
        """A failed import raises Conflict."""
        wait, seconds = Wait(timeout, "The image was still being imported"), 0.0
        while True:
            query = {"tenant": self.tenant, "wait_seconds": seconds}
            image = Image.from_json(await self._api.call("GET", image_path(image), query=query))
            if image.error:
                raise errors.Conflict(image.error["code"], f"The import failed. {image.error['detail']}")
            if image.state == "ready":
                return image
            seconds = wait.next_poll()

    async def import_image(self, name: str, source: str, *, credential: str | None = None) -> Image:
        """Start an import and wait for its end."""
        return await self.wait_for_import(await self.start_import(name, source, credential=credential))

    async def delete_image(self, image: Image | str) -> None:
        """It stops an import, and harms no session or checkpoint."""
        await self._api.call("DELETE", image_path(image), query={"tenant": self.tenant})

    async def credentials(self) -> list[Credential]:
        """Your own and the shared ones. A manager sees all of the tenant's."""
        return list(map(Credential.from_json, await self._api.items("/credentials", tenant=self.tenant)))

    async def _credential(self, method: str, path: str, body: Json | None = None) -> Credential:
        return Credential.from_json(
            await self._api.call(method, path, body=body, query={"tenant": self.tenant})
        )

    async def create_credential(
        self, name: str, *, kind: str = "static", env: str | None = None, **fields: Unpack[CredentialFields]
    ) -> Credential:
        """If it needs a token, the first is fetched at once, and `renewal_error` says if that failed."""
        return await self._credential(
            "POST", "/credentials", {"name": name, "kind": kind, "env": env, **fields}
        )

    async def change_credential(self, name: str, **fields: Unpack[CredentialFields]) -> Credential:
        """Changing `hosts`, `token_url` or `api_url` needs the secrets again."""
        return await self._credential("PATCH", credential_path(name), {**fields})

    async def renew_credential(self, name: str) -> Credential:
        """If its renewal is failing, try again now."""
        return await self._credential("POST", f"{credential_path(name)}/renew")

    async def revoke_credential(self, name: str, *, owner: str | None = None) -> None:
        await self._api.call("DELETE", credential_path(name), query={"tenant": self.tenant, "owner": owner})

    async def rules(self) -> list[Rule]:
        return list(map(Rule.from_json, await self._api.items("/egress-rules", tenant=self.tenant)))

    async def add_rule(
        self,
        host: str | None = None,
        *,
        port: int | None = None,
        methods: list[str] | None = None,
        paths: list[str] | None = None,
        preset: str | None = None,
        private: bool = False,
    ) -> Rule:
        """For a manager. Give `host` or `preset`."""
        body = {"host": host, "port": port, "methods": methods, "paths": paths, "preset": preset}
        reply = await self._api.call(
            "POST", "/egress-rules", body=body | {"private": private}, query={"tenant": self.tenant}
        )
        return Rule.from_json(reply)

    async def remove_rule(self, rule: Rule | str) -> None:
        await self._api.call("DELETE", f"/egress-rules/{checked_id(rule, 'a rule')}")

    async def denials(self, *, session: str | None = None) -> list[Denial]:
        """Newest first."""
        found = await self._api.items("/egress-denials", tenant=self.tenant, session=session)
        return list(map(Denial.from_json, found))

    async def allow_denial(
        self, denial: Denial, scope: Literal["once", "always"], *, private: bool = False
    ) -> None:
        """For a manager."""
        await self.request("POST", f"/egress-denials/{denial.id}/allow", {"scope": scope, "private": private})

    async def upload(self, source: str | Path, *, unpack: bool = False) -> str:
        """Returns an id for a new session's `inputs`. `unpack` is for a zip or a tar."""
        query = {"name": Path(source).name, "unpack": unpack, "tenant": self.tenant}
        reply = await self._api.call(
            "POST", "/uploads", query=query, content=lambda: chunks_of(Path(source), None)
        )
        return str(reply["id"])

    async def artifacts(self, *, session: str | None = None, state: str | None = None) -> list[Artifact]:
        found = await self._api.items("/artifacts", session=session, state=state, tenant=self.tenant)
        return [Artifact.from_json(each) for each in found]

    async def artifact(self, artifact: Artifact | str) -> Artifact:
        key = checked_id(artifact, "an artifact")
        return Artifact.from_json(await self._api.call("GET", f"/artifacts/{key}"))

    async def wait_for_approval(self, artifact: Artifact | str, *, timeout: float | None = None) -> Artifact:
        wait, pause = Wait(timeout, "Nobody had reviewed the artifact"), 0.1
        while (found := await self.artifact(artifact)).state == "pending":
            await sleep(pause := wait.next_poll(min(pause * 2, 5)))
        if found.state != "approved":
            raise errors.NotApproved(
                found.state, f"{found.path} was {found.state}. {found.decision_note or ''}".strip()
            )
        return found

    async def download_artifact(
        self, artifact: Artifact | str, target: str | Path, *, progress: Progress | None = None
    ) -> None:
        """An approved one. Its bytes are checked against the digest that was reviewed."""
        found = await self.artifact(artifact)
        await self._api.save(f"/artifacts/{found.id}/content", {}, Path(target), progress, found.sha256)

    async def create_webhook(
        self,
        url: str,
        kinds: Sequence[str],
        *,
        format: str = "standard",
        name: str = "",
        private: bool = False,
    ) -> Webhook:
        """For a manager. Store its `secret`, which no later call returns."""
        body = {"url": url, "kinds": list(kinds), "format": format, "name": name, "private": private}
        # The reply to a repeat would lack the secret.
        return Webhook.from_json(await self.request("POST", "/webhooks", body, tenant=self.tenant))

    async def webhooks(self) -> list[Webhook]:
        return list(map(Webhook.from_json, await self._api.items("/webhooks", tenant=self.tenant)))

    async def delete_webhook(self, webhook: Webhook | str) -> None:
        await self._api.call("DELETE", webhook_path(webhook))

    async def resume_webhook(self, webhook: Webhook | str) -> Webhook:
        """You become its owner."""
        return Webhook.from_json(await self._api.call("POST", f"{webhook_path(webhook)}/resume"))

    async def test_webhook(self, webhook: Webhook | str) -> Delivery:
        """Returns before the message is sent."""
        return Delivery.from_json(await self.request("POST", f"{webhook_path(webhook)}/test"))

    async def deliveries(self, webhook: Webhook | str, *, state: str | None = None) -> list[Delivery]:
        """Newest first."""
        found = await self._api.items(f"{webhook_path(webhook)}/deliveries", state=state)
        return list(map(Delivery.from_json, found))

    async def redeliver(self, webhook: Webhook | str, delivery: Delivery | str) -> Delivery:
        path = f"{webhook_path(webhook)}/deliveries/{checked_id(delivery, 'a delivery')}/redeliver"
        return Delivery.from_json(await self._api.call("POST", path))
