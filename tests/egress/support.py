SECRET = "real-secret-0123456789"
BEARER = f"Bearer {SECRET}"
CURL = 'curl -sS -H "Authorization: Bearer $API_KEY"'


def add_credential(client, server, **fields):
    kind = {} if fields.get("kind") == "oauth2" else {"secret": SECRET}
    body = {"name": "key", "env": "API_KEY", "hosts": [server.authority]} | kind | fields
    return client.ok("POST", f"/credentials?tenant={client.tenant}", **body)


def add_oauth_credential(client, server, **fields):
    client_fields = {
        "token_url": f"{server.url}/token",
        "client_id": "client",
        "client_secret": "client-secret-value",
    }
    return add_credential(client, server, kind="oauth2", **client_fields | fields)


def denials(client):
    return {(each["host"], each["reason"]) for each in client.ok("GET", "/egress-denials")["items"]}
