"""What a start asks of the database. Each query adds to its latency, and most hold up every other writer."""

import json
import subprocess
import sys

from tests.stack import ROOT

COUNT = """
import json, sys, django
django.setup()
from django.db import connection
from django.test.utils import CaptureQueriesContext
from sessions.core.actors import Actor
from sessions.lifecycle import managing, operations
from sessions.models import Tenant

tenant = Tenant.objects.get(slug=sys.argv[1])
actor, found = Actor(tenant.members.get().user), {}

def count(name, change, *arguments, **options):
    with CaptureQueriesContext(connection) as queries:
        session = change(*arguments, actor=actor, **options)
    statements = [query["sql"] for query in queries]
    found[name] = [session.state, len(statements), sum(each.startswith("BEGIN") for each in statements)]
    return session

session = count("create", managing.create_session, tenant)
count("suspend", operations.suspend_session, session, memory=False)
count("wake", operations.resume_session, session)
count("delete", operations.end_session, session)
print(json.dumps(found))
"""
# The state that each ends in, and its most statements and transactions. A race with the worker can add a few.
# One transaction of each start only reads, for its lease.
BUDGETS = {
    "create": ("running", 52, 3),
    "suspend": ("suspended", 21, 3),
    "wake": ("running", 56, 3),
    "delete": ("ended", 26, 2),
}


def test_each_change_of_state_keeps_to_its_budget(stack):
    stack.member(tenant := stack.tenant())
    env = stack.env | {"DJANGO_SETTINGS_MODULE": "console.settings"}
    found = json.loads(subprocess.check_output([sys.executable, "-c", COUNT, tenant], cwd=ROOT, env=env))
    for name, (state, most_statements, most_transactions) in BUDGETS.items():
        assert found[name][0] == state
        assert found[name][1] <= most_statements, found
        assert found[name][2] <= most_transactions, found
