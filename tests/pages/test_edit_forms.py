"""Every edit form's merge, without a browser. test_stale_forms.py has one."""

import html
import random
import re

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from django.utils import timezone

from console.pages.edit_forms import merge
from sessions.core import vault
from sessions.egress.kinds import KINDS
from sessions.egress.presets import PRESETS
from sessions.models import Credential, Installation, Member, RuntimeClass, Session, Tenant
from tests.people.conftest import Cast
from tests.servers import Server

A, B, C = "a.example.com", "b.example.com", "c.example.com"
LIMITS = {"cpus": 1, "memory_mb": 1024, "disk_mb": 1024, "processes": 64, "output_mb": 1}


@pytest.fixture
def cast(db):
    return Cast()


class Tab:
    """An open page. `fields` are the values that its form would send if it were left alone."""

    def __init__(self, browser, path, action=None, **fields):
        self._browser, self._action, self._fields = browser, action or path, fields
        self._form_start = f'action="{action}"' if action else ""
        self._read(browser.get(path))

    def _read(self, response):
        self.text = html.unescape(response.text)
        form = self.text[self.text.index(self._form_start) :]
        self._fields["shown"] = re.search(r'name="shown" value="([^"]+)"', form)[1]

    def save(self, **typed):
        self._fields |= typed
        response = self._browser.post(self._action, self._fields)
        if response.status_code != 302:
            self._read(response)
        return response.status_code


def test_a_merge_keeps_each_sides_changes_and_reports_only_true_conflicts():
    choose = random.Random(1).choice
    for _ in range(2000):
        sides = [
            {key: value for key in "abc" if (value := choose([None, "", "1"])) is not None} for _ in "123"
        ]
        merged, conflicts = merge(*sides)
        rows = {key: [side.get(key) for side in sides] for key in "abc"}
        for key, (shown, typed, stored) in rows.items():
            assert merged.get(key) == (stored if typed == shown else typed)
        assert conflicts == any(len(set(row)) == 3 for row in rows.values())
        shown, typed, stored = map(set, sides)
        merged, conflicts = merge(*map(list, sides))
        assert (sorted(merged), conflicts) == (sorted(stored - (shown - typed) | (typed - shown)), False)


@pytest.mark.parametrize(
    ("path", "stored"),
    [
        ("/admin/tenants/acme/quota", lambda: Tenant.objects.get(slug="acme").quota),
        ("/admin/default-quota", lambda: Installation.current().default_quota),
        ("/admin/queue", lambda: Installation.current().capacity),
    ],
)
def test_limits(cast, path, stored):
    first, second, third = (Tab(cast.browser("operator"), path) for _ in "123")
    assert (first.save(memory_mb="1.5"), second.save(cpus="3")) == (302, 302)
    assert third.save(memory_mb="4", max_running="9") == 409
    assert "set “Memory (GB)” to “1.5”" in third.text
    assert re.search(r'name="memory_mb" value="4"', third.text)
    assert stored() == {"memory_mb": 1536, "cpus": 3}
    assert third.save(cpus="3") == 302
    assert stored() == {"memory_mb": 4096, "cpus": 3, "max_running": 9}


def test_a_runtime_class(cast):
    path, fields = "/admin/runtime-classes/gvisor", {"platform": "systrap", "directfs": "on"}
    first, second = (Tab(cast.browser("operator"), path, **fields, allow_root="on") for _ in "12")
    assert (first.save(directfs="off", allow_root=""), second.save(overhead_mb="7")) == (302, 302)
    row = RuntimeClass.objects.get()
    assert (row.options["directfs"], row.allow_root, row.overhead_mb) == ("off", False, 7)


@pytest.mark.parametrize(
    ("theirs", "mine", "status", "egress"),
    [
        ({"egress": A}, {"egress": f"{A} {B} {C}"}, 302, [A, C]),
        ({"network": "none"}, {"egress": f"{A} {B} {C}"}, 409, []),
        ({"egress": f"{A} {B} {C}"}, {"network": "none"}, 409, [A, B, C]),
        ({"network": "none"}, {"name": "renamed"}, 302, []),
    ],
)
def test_a_sessions_hosts_merge_but_never_reopen_its_network(cast, theirs, mine, status, egress):
    cast.api("manager")("POST", "/egress-rules", {"host": "*.example.com"})
    session = cast.session("member")
    Session.objects.update(limits=LIMITS, egress=[A, B])
    fields = {"network": "listed", "egress": f"{A} {B}", "idle_seconds": 300}
    first, second = (Tab(cast.browser("member"), f"/sessions/{session.id}/settings", **fields) for _ in "12")
    assert (first.save(**theirs), second.save(**mine)) == (302, status)
    assert Session.objects.get().egress == egress


def test_a_label_that_is_left_alone_keeps_its_exact_value(cast):
    session = cast.session("member")
    Session.objects.update(limits=LIMITS, labels={"note": "two\nlines "})
    tab = Tab(cast.browser("member"), f"/sessions/{session.id}/settings", idle_seconds=300)
    shown = re.search(r'name="labels"[^>]*>\n(.*?)</textarea>', tab.text)[1]
    assert tab.save(labels=f"new=1\r\n{shown}") == 302
    assert Session.objects.get().labels == {"note": "two\nlines ", "new": "1"}


def test_a_secret_goes_to_no_host_that_its_user_has_not_seen(cast):
    new = {"name": "key", "env": "KEY", "hosts": [A], "secret": "the-first-secret"}
    assert cast.api("member")("POST", "/credentials", new).status_code == 201
    path = "/tenants/acme/credentials/member/key"
    first, second, third = (Tab(cast.browser("member"), path, hosts=A, swap_in="header") for _ in "123")
    assert (first.save(hosts=B, secret="their-own-secret"), second.save(username="git")) == (302, 302)
    assert third.save(secret="my-own-secret") == 409
    assert f"set “Hosts” to “{B}” and rotated the credential" in third.text
    assert "my-own-secret" not in third.text
    assert vault.unseal(Credential.objects.get()) == {"secret": "their-own-secret"}
    assert third.save(hosts=B, username="git") == 302
    credential = Credential.objects.get()
    assert (credential.hosts, credential.username) == ([B], "git")
    assert vault.unseal(credential) == {"secret": "my-own-secret"}


def test_two_removals_from_a_credentials_limits_do_not_add_up_to_no_limit(cast):
    new = {"name": "key", "env": "KEY", "hosts": [A], "secret": "a-secret", "methods": ["GET", "POST"]}
    assert cast.api("member")("POST", "/credentials", new).status_code == 201
    path = "/tenants/acme/credentials/member/key"
    first, second = (Tab(cast.browser("member"), path, hosts=A, swap_in="header") for _ in "12")
    assert (first.save(methods="get", paths="/a/**\r\n/b"), second.save(methods="POST")) == (302, 409)
    assert "set “Methods” to “GET”" in second.text
    assert Credential.objects.values_list("methods", "paths").get() == (["GET"], ["/a/**", "/b"])


@pytest.mark.parametrize("kind", KINDS)
def test_the_form_for_a_new_credential_has_each_kinds_fields_and_sends_no_secret_back(cast, kind):
    secrets = dict.fromkeys(KINDS[kind].secrets, "typed-secret")
    page = cast.browser("member").post("/tenants/acme/credentials/new", {"kind": kind, **secrets}).text
    assert {*KINDS[kind].options, *secrets} <= set(re.findall(r' name="(\w+)"', page))
    assert "enter it again" in page
    assert "typed-secret" not in page


def test_a_presets_form_takes_a_github_app_and_adds_its_rule(cast):
    manager, path = cast.browser("manager"), "/tenants/acme/credentials/new?preset="
    assert {manager.get(path + name).status_code for name in PRESETS} == {200}
    assert manager.get(path + "other").status_code == 422
    pem = rsa.generate_private_key(65537, 2048).private_bytes(
        Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()
    )
    with Server() as github:
        host = f"127.0.0.1:{github.port}"
        app = {
            "app_id": "1",
            "installation_id": "2",
            "api_url": f"https://{host}/api/v3",
            "private_key": pem.decode(),
        }
        limits = {"repositories": "app\r\ndocs", "permissions": "contents = read", "paths": "/acme/**"}
        page = manager.post(
            path + "github-app", {"name": "app", "add_rules": "on"} | app | limits, follow=True
        )
    assert f"Added network rules for {host}." in page.text
    credential = Credential.objects.get()
    assert (credential.env, credential.hosts) == ("GH_ENTERPRISE_TOKEN", [host])
    assert credential.options["repositories"] == ["app", "docs"]
    assert credential.options["permissions"] == {"contents": "read"}
    assert credential.tenant.egress_rules.get().paths == ["/acme/**"]

    Credential.objects.update(renewal_stopped_at=timezone.now())
    edit = manager.get("/tenants/acme/credentials/manager/app").text
    assert ">\ncontents=read</textarea>" in edit
    for text in (edit, manager.get("/tenants/acme/credentials").text):
        assert "Token renewal has stopped." in text


def test_a_members_role(cast):
    path, member = "/tenants/acme/members", Member.objects.filter(user__username="member")
    first, second, third = (Tab(cast.browser("manager"), path, f"{path}/member/role") for _ in "123")
    assert (first.save(role="reviewer"), second.save(role="member")) == (302, 302)
    assert third.save(role="manager") == 409
    assert "set “Role” to “Reviewer”" in third.text
    assert member.get().role == "reviewer"
    assert third.save() == 302
    assert member.get().role == "manager"


def test_a_form_whose_shown_values_were_altered_saves_nothing(cast):
    assert Tab(cast.browser("operator"), "/admin/queue").save(cpus="3", shown="other") == 422
    assert Installation.current().capacity == {}
