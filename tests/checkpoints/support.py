import uuid

from tests.client import Session


def take(session, **fields):
    return session.ok("POST", "/checkpoints", **fields)


def listed(session):
    return session.ok("GET", "/checkpoints")["items"]


def roll_back(session, checkpoint, **fields):
    return session.ok("POST", "/rollback", checkpoint=checkpoint["id"], **fields)


def fork(session, client=None, **fields):
    client = client or session.client
    return [
        Session(client, each["id"]) for each in client.ok("POST", f"{session.path}/forks", **fields)["items"]
    ]


def folder_of(stack, checkpoint_id):
    return stack.layout.node / "checkpoints" / uuid.UUID(checkpoint_id).hex


def is_stored(stack, checkpoint_id):
    return folder_of(stack, checkpoint_id).exists()


def used(stack, tenant):
    return stack.operator.ok("GET", f"/tenants/{tenant}")["usage"]


def set_quota(stack, tenant, **quota):
    stack.operator.ok("PATCH", f"/tenants/{tenant}", quota=quota)
