SERVER = {"command": "python3 -u -m http.server 8000", "background": True}
UNTIL_READY = "until curl -fs -o /dev/null localhost:8000; do sleep 0.1; done"


def steps_of(*steps):
    return [{"command": step} if isinstance(step, str) else step for step in steps]


def build(client, *steps, name="web", **fields):
    return client.ok(
        "POST", "/templates", name=name, steps=steps_of(*steps), **{"wait_seconds": 100} | fields
    )


def built(client, *steps, **fields):
    template = build(client, *steps, **fields)
    assert template["state"] == "ready", template
    return template


def save(session, name="web", **fields):
    """A template of the session's files as they are."""
    checkpoint = session.ok("POST", "/checkpoints", memory=False)
    return session.client.ok("POST", "/templates", name=name, checkpoint=checkpoint["id"], **fields)


def listed(client):
    return sorted(
        (each["maker"], each["name"], each["state"]) for each in client.ok("GET", "/templates")["items"]
    )


def live_sessions(client):
    return [each for each in client.ok("GET", "/sessions")["items"] if each["state"] != "ended"]
