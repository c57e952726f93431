import base64

from tests.client import Session, eventually, refusal
from tests.egress.support import BEARER, CURL, SECRET, add_credential, add_oauth_credential, files_with
from tests.servers import oauth_server


def test_the_server_gets_the_secret_and_the_sandbox_a_placeholder(owner, api, holder):
    holder.sh(
        f'{CURL} {api.url}/v1/models?q=1; curl -s -u "me:$API_KEY" {api.url}; curl -s -u me:mine {api.url}'
    )
    logins = [f"Basic {base64.b64encode(login.encode()).decode()}" for login in (f"me:{SECRET}", "me:mine")]
    assert api.authorizations() == [BEARER, *logins]
    uses = eventually(lambda: len(found := holder.events("credential_used")) == 2 and found)
    assert uses[0]["detail"] == {
        "credential": "key",
        "host": api.authority,
        "method": "GET",
        "path": "/v1/models",
        "count": 1,
    }
    assert owner.ok("GET", "/credentials/key")["last_used_at"]


def test_a_placeholder_works_only_for_its_own_session(owner, api, holder):
    stolen = holder.sh("echo $API_KEY")
    for thief in (owner.session(), owner.session(credentials=["key"])):
        thief.sh(f"{CURL} {api.url}", env={"API_KEY": stolen})
    assert api.authorizations() == [f"Bearer {stolen}"] * 2


def test_a_secret_is_replaced_awake_or_asleep_and_the_placeholder_stays(owner, api, holder):
    call = f"{CURL} -o /dev/null {api.url}; echo $API_KEY"
    placeholders = {holder.sh(call, shell="s")}
    owner.ok("PATCH", "/credentials/key", secret="second\n")
    placeholders.add(holder.sh(call, shell="s"))
    holder.suspend()
    owner.ok("PATCH", "/credentials/key", secret="third")
    placeholders.add(holder.sh(call))
    owner.ok("DELETE", "/credentials/key")
    placeholders.add(holder.sh(call))
    add_credential(owner, api, secret="fourth")
    placeholders.add(holder.sh(call))
    holder.ok("PATCH", credentials=["key"])
    placeholders.add(holder.sh(call))
    (placeholder,) = placeholders
    secrets = (SECRET, "second", "third", placeholder, placeholder, "fourth")
    assert api.authorizations() == [f"Bearer {secret}" for secret in secrets]


def test_a_credential_added_later_reaches_a_lasting_shell(owner, api, session):
    session.sh("true", shell="s")
    add_credential(owner, api)
    assert session.ok("PATCH", credentials=["key"])["credentials"] == ["key"]
    session.sh(f"{CURL} {api.url}", shell="s")
    assert api.authorizations() == [BEARER]


def test_the_secret_is_nowhere_to_be_found(stack, owner, api, holder):
    with oauth_server() as oauth:
        stack.allow(owner.tenant, oauth)
        add_oauth_credential(owner, oauth, name="oauth", env="TOKEN", refresh_token="refresh-first")
        holder.ok("PATCH", credentials=["key", "oauth"])
        terminal = holder.terminal()
        terminal.type(
            f'{CURL} -v {api.url}; curl -vH "Authorization: Bearer $TOKEN" {oauth.url}; env; echo end $((6 * 7))\r'
        )
        terminal.shows("end 42")
        assert (api.authorizations(), oauth.statuses) == ([BEARER], [200])
        placeholder = holder.sh("echo $API_KEY")
        holder.suspend()
    secrets = [SECRET, "client-secret-value", "refresh-first", oauth.refresh_token, *oauth.tokens]

    assert "snapshot/pages.img" in files_with(stack.layout.data, placeholder)
    assert files_with(stack.layout.data, *secrets) == ""
    replies = [owner.get(path).text for path in ("/credentials", "/events?limit=500", holder.path)]
    in_sandbox = holder.sh(
        "cat /proc/[0-9]*/environ; grep -r '' /run/stockade /workspace ~ /tmp", user="root"
    )
    assert not [secret for secret in secrets if secret in in_sandbox + "".join(replies)]


def test_the_key_can_be_rotated_while_sessions_work(stack, owner, api, holder):
    key_file = stack.layout.data / "credentials.key"
    old_key = key_file.read_text()
    stack.cli("rotate-key")
    assert old_key.strip() not in key_file.read_text()
    assert key_file.stat().st_mode & 0o777 == 0o600
    holder.suspend()
    holder.sh(f"{CURL} {api.url}")
    assert api.authorizations() == [BEARER]

    new_key = key_file.read_text()
    key_file.write_text(old_key)
    try:
        holder.suspend()
        assert "cannot be decrypted" in holder.sh(f"{CURL} {api.url}")
    finally:
        key_file.write_text(new_key)


def test_a_credential_is_its_makers_own_unless_a_manager_shares_theirs(stack, owner, api, holder):
    teammate, manager = stack.member(owner.tenant), stack.member(owner.tenant, "manager")
    assert refusal(teammate.get("/credentials/key")) == (404, "not_found")
    bare = owner.session()
    for client, route, method in [
        (teammate, "/sessions", "POST"),
        (manager, "/sessions", "POST"),
        (manager, bare.path, "PATCH"),
    ]:
        assert client.request(method, route, json={"credentials": ["key"]}).json()["field"] == "credentials"
    assert refusal(manager.patch("/credentials/key", json={"shared": True})) == (403, "owner_required")
    assert refusal(owner.patch("/credentials/key", json={"shared": True})) == (403, "manager_required")

    add_credential(manager, api, name="team", secret="team-secret", shared=True)
    theirs = teammate.session(credentials=["team"])
    assert refusal(teammate.patch("/credentials/team", json={"secret": "x"})) == (403, "owner_required")
    assert refusal(teammate.delete("/credentials/team")) == (403, "owner_required")
    theirs.sh(f"{CURL} {api.url}")
    manager.ok("PATCH", "/credentials/team", shared=False)
    theirs.sh(f"{CURL} {api.url}")

    manager.ok("DELETE", f"/tenants/{owner.tenant}/members/{owner.username}?transfer_to={teammate.username}")
    inherited = Session(teammate, holder.id)
    inherited.sh(f"{CURL} {api.url}")
    assert (inherited.get()["credentials"], inherited.get()["withdrawn_credentials"]) == ([], ["key"])
    assert [seen.startswith("Bearer stockade_") for seen in api.authorizations()] == [False, True, True]


def test_bad_fields_are_named_and_never_repeat_the_secret(owner, api):
    sound = {"name": "key", "env": "API_KEY", "hosts": ["api.example.com"], "secret": SECRET}
    oauth = {"kind": "oauth2", "secret": None, "client_id": "c", "client_secret": SECRET}
    for change, field in [
        ({"name": "a/b"}, "name"),
        ({"env": "PATH"}, "env"),
        ({"env": "1x"}, "env"),
        ({"hosts": []}, "hosts"),
        ({"hosts": ["*.example.com"]}, "hosts"),
        ({"hosts": ["example.com/v1"]}, "hosts"),
        ({"secret": None}, "secret"),
        ({"secret": f"{SECRET}\r\nX-Evil: 1"}, "secret"),
        ({"secret": [SECRET]}, "secret"),
        ({"scope": "all"}, "scope"),
        (oauth, "token_url"),
        (oauth | {"token_url": "http://example.com/token"}, "token_url"),
        (oauth | {"token_url": "https://[/token"}, "token_url"),
    ]:
        response = owner.post("/credentials", json=sound | change)
        assert (response.status_code, response.json()["field"]) == (422, field), change
        assert SECRET not in response.text
    assert owner.ok("POST", "/credentials", **sound)["unallowed_hosts"] == ["api.example.com"]
    assert refusal(owner.post("/credentials", json=sound)) == (409, "credential_exists")
    assert owner.patch("/credentials/key", json={"hosts": ["evil.example.com"]}).json()["field"] == "secret"
    assert (
        owner.ok("PATCH", "/credentials/key", hosts=[api.authority], secret=SECRET)["unallowed_hosts"] == []
    )
    clash = owner.post("/sessions", json={"credentials": ["key"], "env": {"API_KEY": "mine"}})
    assert "would both set API_KEY" in clash.json()["detail"]
