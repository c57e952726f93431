"""A tenant with something on every page, and a visit to each of them."""

import io
import uuid
import zipfile

from PIL import Image

from tests.client import Session, eventually
from tests.formats.documents.support import line, pdf, run, word, workbook
from tests.pages.support import PASSWORD, press, says, shows
from tests.pages.test_second_factor import add_factor, give_password

# Names as long as people really make them, with nowhere to break a line.
LONG = "quarterly_reconciliation_of_all_regional_accounts"
OUTPUT = f"""cd /output; seq 20 > list.txt; echo '<p>Totals' > page.html; head -c 600 /bin/ls > program
printf 'region,sum,{LONG}\\nnorth,1.50,=1+1\\nsouth,2.25,x\\n' > {LONG}.csv
tar cf pack.tar list.txt page.html; ln -s /etc/passwd link; cp list.txt /workspace/{LONG}.txt; mkdir /workspace/src"""


def _chart():
    Image.linear_gradient("L").resize((900, 300)).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def _project():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("notes.txt", "Totals for March\n")
        archive.writestr(f"reports/{LONG}.csv", "region,sum\nnorth,1.50\n")
    return data.getvalue()


class Tour:
    """Iterating gives (name, page), with the page showing that stop."""

    def __init__(self, stack, visitors, owner, page, operator_page):
        self.stack, self.owner = stack, owner
        self.page, self.admin, self.guest = page, operator_page, visitors.new(stack.url)
        self.tenant = f"/tenants/{owner.tenant}"
        self.refused_parts = []
        for status in (403, 404, 410, 422):
            visitors.expect_status(status)
        for each in (self.page, self.admin, self.guest):
            each.on("response", self._note_refused_part)

    def __iter__(self):
        yield from self._visit(self.page, {"no sessions": "/", "no jobs": f"{self.tenant}/jobs"})
        self._fill()
        for part in (
            self._signed_out,
            self._session,
            self._templates,
            self._tenant,
            self._review,
            self._second_factor,
            self._admin,
            self._asleep,
        ):
            yield from part()
        assert self.refused_parts == []

    def _note_refused_part(self, response):
        """An error page has such a status on purpose, but no script, style or image may."""
        if response.status >= 400 and not response.request.is_navigation_request():
            self.refused_parts.append(response.url)

    def _visit(self, page, addresses, status=200):
        for name, address in addresses.items():
            assert page.goto(address).status == status, name
            yield name, page

    def _fill(self):
        owner, operator = self.owner, self.stack.operator
        operator.ok("PATCH", f"{self.tenant}/members/{owner.username}", role="manager")
        self.reviewer = self.stack.member(owner.tenant, "reviewer", password=PASSWORD)
        self.invitation = owner.ok("POST", f"{self.tenant}/invitations", note="ada@example.com")
        owner.ok(
            "POST", "/credentials", name="models", env="MODEL_KEY", hosts=["api.example.com"], secret="s"
        )
        owner.ok("POST", "/egress-rules", host="packages.internal.example.com")
        # Its host has a private address, so the import fails before any connection.
        owner.ok(
            "POST", "/images", name="tools", source=f"docker://packages.internal.example.com/{'a' * 200}"
        )
        self.upload = owner.post("/uploads?name=project.zip&unpack=true", content=_project()).json()
        steps = [{"name": "Total", "command": f"seq 60; echo odd >&2; echo 3 > /output/{LONG}.txt"}]
        self.job = owner.ok("POST", "/jobs", name="totals", steps=steps, wait_seconds=0)

        session = self.session = owner.session(name="fix-flaky-tests", labels={"repo": "website"})
        session.ok("PUT", "/hold", seconds=600)
        session.ok("PUT", f"/shares/{self.reviewer.username}", access="watch")
        session.terminal().type("ls --color /; echo ready $((1 + 1))\r")
        for name, content in {
            "chart.png": _chart(),
            "book.xlsx": workbook(["north", "=1+1", LONG]),
            "letter.docx": word(f"<w:p>{run(LONG)}</w:p>"),
            "report.pdf": pdf(line("Totals") + line("white", 600, "1 g")),
        }.items():
            session.request("PUT", f"/files?path=/output/{name}", content=content).raise_for_status()
        # No rule allows the host, so the gateway refuses it without a look-up.
        self.command = session.run(f"{OUTPUT}; ls; curl -sS https://refused.example.com")
        self.publication = session.publish(note="March")
        self.artifacts = {each["path"].rpartition(".")[2]: each for each in self.publication["artifacts"]}
        self.reviewer.review("approve", self.artifacts["txt"], self.artifacts["png"]).raise_for_status()
        session.sh("sed -i s/^12$/twelve/ /output/list.txt")
        corrected = session.publish(note="March, corrected")["artifacts"]
        self.artifacts["txt"] = next(each for each in corrected if each["path"] == "list.txt")
        self.reviewer.review("reject", self.artifacts["program"], note="Not a report").raise_for_status()
        eventually(lambda: owner.ok("GET", "/egress-denials")["items"])
        Session(owner, self.job["session"]).until(state="ended")

    def _signed_out(self):
        guest = self.guest
        invitation = self.invitation["url"].partition("/invitations/")[2]
        yield from self._visit(
            guest, {"invitation": f"/invitations/{invitation}", "reference": "/api/v1/docs"}
        )
        yield from self._visit(guest, {"stale single sign-on": "/login/sso/callback"}, 403)
        yield from self._visit(guest, {"spent link": "/login/link/spent"}, 410)
        yield from self._visit(guest, {"not found": "/nowhere"}, 404)
        yield from self._visit(self.page, {"not allowed": "/admin/"}, 403)
        yield from self._visit(guest, {"sign in": "/login"})
        guest.get_by_label("User name").fill(self.reviewer.username)
        guest.get_by_label("Password").fill(PASSWORD)
        press(guest, "Sign in")
        guest.goto(self.session.path)
        shows(guest, "ready 2")
        yield "watching", guest

    def _session(self):
        page, path = self.page, self.session.path
        checkpoint = self.session.ok("POST", "/checkpoints", name=LONG, memory=False)["id"]
        self.session.sh(f"touch {LONG}.bak; rmdir src")
        tabs = ("status", "commands", "files", "publications", "recordings", "sharing", "events", "settings")
        yield from self._visit(
            page,
            {
                "sessions": "/",
                "new session": "/sessions/new",
                **{f"session {tab}": f"{path}/{tab}" for tab in tabs},
                "session command": f"{path}/commands/{self.command['id']}",
                "session file": f"{path}/files?path=/workspace/{LONG}.txt",
                "session checkpoints": f"{path}/checkpoints",
                "session changes": f"{path}/checkpoints/{checkpoint}/changes",
                "session fork": f"{path}/fork",
                "deleted session": f"/sessions/{self.job['session']}",
            },
        )
        self.session.sh(f"read < <(python3 -um http.server -b 127.0.0.1 -d /{LONG} 2>/dev/null)")
        page.goto(f"{path}/apps")
        press(page, "Make link")
        says(page, "Copy your link now")
        yield "session apps", page
        page.goto(path)
        shows(page, "ready 2")
        yield "session terminal", page
        press(page, "Delete")
        yield "dialog", page

    def _templates(self):
        owner, address = self.owner, f"{self.tenant}/templates"
        checkpoint = self.session.ok("GET", "/checkpoints")["items"][0]["id"]
        ready = owner.ok("POST", "/templates", name=LONG, checkpoint=checkpoint)["id"]
        steps = [{"command": "sleep 600", "background": True}, {"command": f"echo {LONG}; exit 1"}]
        failed = owner.ok("POST", "/templates", name=LONG, steps=steps, wait_seconds=100)["id"]
        yield from self._visit(
            self.page,
            {
                "templates": address,
                "template": f"/template/{ready}",
                "failed template": f"/template/{failed}",
                "replace template": f"/template/{failed}/replace",
                "template from checkpoint": f"{address}/new?checkpoint={checkpoint}",
            },
        )

    def _tenant(self):
        page, tenant, upload = self.page, self.tenant, f"/uploads/{self.upload['id']}"
        sections = ("jobs", "uploads", "images", "credentials", "network", "members", "audit", "usage")
        yield from self._visit(
            page,
            {
                **{section: f"{tenant}/{section}" for section in sections},
                "job": f"/jobs/{self.job['id']}",
                "upload": upload,
                "upload file": f"{upload}?path=reports/{LONG}.csv",
                "new credential": f"{tenant}/credentials/new",
                "credential": f"{tenant}/credentials/{self.owner.username}/models",
                "credential from a preset": f"{tenant}/credentials/new?preset=github-app",
                "credential test": f"{tenant}/credentials/{self.owner.username}/models/test",
                "packages": f"{tenant}/network/packages",
                "remove member": f"{tenant}/members/{self.reviewer.username}/remove",
                "account": "/account",
            },
        )
        # Its host has a private address, so each attempt fails before any connection.
        webhook = self.owner.ok(
            "POST", "/webhooks", url=f"https://{LONG}.example.com/", kinds=["job_failed"], name=LONG
        )["id"]
        self.owner.ok("POST", f"/webhooks/{webhook}/test")
        yield from self._visit(
            page, {"webhooks": f"{tenant}/webhooks", "webhook": f"{tenant}/webhooks/{webhook}"}
        )
        self.owner.ok("DELETE", f"/webhooks/{webhook}")
        page.goto(f"{tenant}/tokens")
        page.get_by_label("Purpose").fill("laptop")
        press(page, "Issue token")
        says(page, "Copy your token now")
        yield "tokens", page
        page.goto(f"{tenant}/network")
        page.get_by_label("Host", exact=True).fill("not a host")
        page.keyboard.press("Enter")
        page.locator(".field-error").wait_for()
        yield "refused form", page

    def _review(self):
        kinds = ("txt", "csv", "png", "tar", "program", "xlsx", "docx", "pdf")
        yield from self._visit(
            self.guest,
            {
                "reviews": f"{self.tenant}/reviews",
                "review history": f"{self.tenant}/reviews/history",
                "publication": f"/publications/{self.publication['id']}",
                **{f"artifact {kind}": f"/artifacts/{self.artifacts[kind]['id']}" for kind in kinds},
            },
        )

    def _second_factor(self):
        yield from self._visit(self.guest, {"add second factor": "/account/second-factor"})
        add_factor(self.guest)
        yield "recovery codes", self.guest
        yield from self._visit(self.guest, {"second factor": "/account/second-factor"})
        give_password(self.guest, self.reviewer.username)
        yield "code", self.guest

    def _admin(self):
        slug, username = self.owner.tenant, self.owner.username
        paths = {
            "overview": "",
            "tenants": f"tenants?q={slug}",
            "tenant": f"tenants/{slug}",
            "quota": f"tenants/{slug}/quota?q={slug}",
            "default quota": f"default-quota?q={slug}",
            "users": f"users?q={self.reviewer.username}",
            "offboard": f"users/{username}/offboard",
            "audit": f"audit?in={slug}&kind=session",
            "nodes": "nodes",
            "node": "nodes/local",
            "class": "runtime-classes/gvisor",
            "new class": "drivers/gvisor/new-class",
            **{name: name for name in ("queue", "usage", "sessions", "health", "images", "tokens", "sso")},
            **{name: name for name in ("runtime-classes", "outdated-sessions", "orphans", "checkpoints")},
            "templates": "templates",
        }
        (orphan := self.stack.layout.node / "gvisor" / uuid.uuid4().hex).mkdir(parents=True)
        try:
            yield from self._visit(
                self.admin, {f"admin {name}": f"/admin/{at}" for name, at in paths.items()}
            )
        finally:
            orphan.rmdir()

    def _asleep(self):
        self.session.suspend()
        self.page.goto(self.session.path)
        shows(self.page, "ready 2")
        yield "session asleep", self.page
