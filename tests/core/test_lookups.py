"""The look-ups that every request makes must agree with the ORM's queries."""

import subprocess
import sys

from tests.stack import ROOT

COMPARE = """
import sys, django
django.setup()
from django.db import transaction
from sessions.core import access
from sessions.core.actors import Actor
from sessions.core.errors import Refusal
from sessions.core.lookups import Lookup
from sessions.models import Member, Session, Tenant, Token, User

session_id, *usernames = sys.argv[1:]

def values(row):
    return row and {name: (type(value), value) for name, value in vars(row).items() if name != "_state"}

session = Session.objects.get(pk=session_id)
found = Lookup(Session, "id", related=("tenant", "parent")).find(session.pk)
assert (values(found), values(found.tenant), found.parent) == (values(session), values(session.tenant), None)
assert Lookup(Token, "sha256").find("none") is None

tokens = list(Token.objects.filter(user__username__in=usernames).select_related("user", "member"))
actors = [Actor(token.user, each) for token in tokens for each in (token, None)]
# The actors were loaded before each change, as a long wait's is.
changes = [
    lambda: None,
    lambda: Tenant.objects.filter(pk=session.tenant_id).update(active=False),
    lambda: User.objects.filter(username__in=usernames).update(is_active=False),
    lambda: Member.objects.filter(tenant=session.tenant_id).delete(),
]
for change in changes:
    with transaction.atomic():
        change()
        for actor in actors:
            try:
                allowed = bool(access.session_for(actor, session_id, need=access.Can.WATCH))
            except Refusal:
                allowed = False
            assert allowed == access.sessions_for(actor).filter(pk=session_id).exists(), actor
            print(allowed)
        transaction.set_rollback(True)
"""


def test_a_session_is_found_by_exactly_those_who_can_list_it(stack, owner, session):
    manager, watcher, teammate = (
        stack.member(owner.tenant, role) for role in ("manager", "member", "member")
    )
    session.ok("PUT", f"/shares/{watcher.username}", access="watch")
    # The owner's token for another tenant must not reach it.
    other = stack.tenant()
    stack.operator.ok("POST", f"/tenants/{other}/members", username=owner.username, role="manager")
    stack.operator.ok("POST", f"/tenants/{other}/tokens", username=owner.username)
    usernames = [client.username for client in (owner, manager, watcher, teammate)]
    env = stack.env | {"DJANGO_SETTINGS_MODULE": "console.settings"}
    command = [sys.executable, "-c", COMPARE, session.id, *usernames]
    answers = subprocess.check_output(command, cwd=ROOT, env=env, text=True).split()
    assert (len(answers), answers.count("True")) == (40, 7)
