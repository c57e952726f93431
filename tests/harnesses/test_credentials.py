import json

import pytest

from tests.egress.token_servers import CLIENT, authlib_server, pem, rsa_key


@pytest.mark.soak
def test_a_member_adds_mends_and_revokes_a_credential(stack, owner, shell):
    (shell.folder / "right").write_text(pem(rsa_key()))
    (shell.folder / "wrong").write_text(pem(rsa_key("wrong")))
    with authlib_server() as server:
        stack.allow(owner.tenant, server)
        fields = f"--env KEY --host {server.authority} --token-url {server.token_url} --issuer {CLIENT}"
        added = shell(f"stockade credentials add key --kind jwt {fields} --private-key-file wrong", code=1)
        assert (added.stdout, "invalid_grant" in added.stderr) == ("key: failing\n", True)
        mend = "stockade credentials set key --json --method get --scope read --private-key-file - < right"
        mended = json.loads(shell(mend).stdout)
        assert (mended["renewal_error"], mended["scope"], len(mended["methods"])) == (None, "read", 1)
        assert server.authority in shell("stockade credentials; stockade credentials rm key").stdout
        assert owner.ok("GET", "/credentials")["items"] == []
