"""A fixed cast. In `acme`: a manager, a reviewer, a member, a teammate and the service `ci`.
In `rival`: an outsider, who manages it. Above both: the operator."""

import json

import pytest
from django.test import Client
from django.utils import timezone

from sessions.catalog import available
from sessions.core.actors import SYSTEM
from sessions.models import Event, Member, Node, Session, Tenant, User
from sessions.people import members, tenants, tokens

PASSWORD = "a long enough phrase"
PEOPLE = {
    "manager": ("acme", "manager"),
    "reviewer": ("acme", "reviewer"),
    "member": ("acme", "member"),
    "teammate": ("acme", "member"),
    "outsider": ("rival", "manager"),
}


class Api:
    def __init__(self, token):
        self.client = Client(headers={"Authorization": f"Bearer {token}"})

    def __call__(self, method, path, body=None, **headers):
        data = body if isinstance(body, str | bytes) else "" if body is None else json.dumps(body)
        return self.client.generic(method, f"/api/v1{path}", data, "application/json", headers=headers)

    def items(self, path):
        response = self("GET", path)
        assert response.status_code == 200, response.content
        return response.json()["items"]


class Cast:
    password = PASSWORD

    def __init__(self):
        self.tokens = {"operator": tokens.issue_operator_token()}
        for slug in ("acme", "rival"):
            tenants.create_tenant(slug, actor=SYSTEM)
        for name, (slug, role) in PEOPLE.items():
            members.add_person(Tenant.objects.get(slug=slug), name, role, actor=SYSTEM, password=PASSWORD)
        members.add_service(Tenant.objects.get(slug="acme"), "ci", "member", actor=SYSTEM)
        for member in Member.objects.exclude(tenant__slug="default"):
            self.tokens[member.user.name] = tokens.issue_token(member, actor=SYSTEM)[1]

    def api(self, who):
        """`who` is a name from the cast, or a token."""
        return Api(self.tokens.get(who, who))

    def browser(self, who):
        client = Client()
        client.force_login(User.objects.get(username=who))
        return client

    def session(self, owner, slug="acme", state="suspended"):
        """A session's record, with no sandbox behind it."""
        return Session.objects.create(
            tenant=Tenant.objects.get(slug=slug),
            owner=User.objects.get(username=owner),
            node=Node.objects.get_or_create(name="local")[0],
            limits=available.default_limits(),
            idle_seconds=300,
            state=state,
            changed_at=timezone.now(),
        )

    def last_event(self):
        event = Event.objects.latest("id")
        return event.kind, event.actor, event.revokes


@pytest.fixture
def cast(db):
    return Cast()
