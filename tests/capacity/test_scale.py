"""The number of queries does not grow with the database, and an older database is charged rightly."""

import pytest
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from console.api import sessions as session_routes
from console.api import tenants as tenant_routes
from sessions.capacity import placement, queue_state, usage
from sessions.core import access
from sessions.core.actors import SYSTEM
from sessions.lifecycle import queue
from sessions.models import Node, Session, Tenant, User

LIMITS = {"cpus": 1, "memory_mb": 1024}


def test_lists_and_admission_take_a_fixed_number_of_queries(db):
    node = Node.objects.create(name="local", cores=2, memory_mb=8192, disk_free_mb=10**6)
    owner, counts = User.objects.create(username="owner"), []

    def session(tenant, state):
        size = {"limits": LIMITS, "host_memory_mb": 1344, **LIMITS}
        return Session(
            tenant=tenant,
            owner=owner,
            node=node,
            state=state,
            idle_seconds=9,
            changed_at=timezone.now(),
            **size,
        )

    for tenants in (1, 2, 30):
        made = Tenant.objects.bulk_create(Tenant(slug=f"t{tenants}-{number}") for number in range(tenants))
        Session.objects.bulk_create(
            session(tenant, state) for tenant in made for state in ["queued", "suspended"] * tenants
        )
        with CaptureQueriesContext(connection) as queries:
            queue.apply(session(made[0], "starting"), node.name, usage.usage_of(made[0]))
            session_routes.describe(list(access.sessions_for(SYSTEM)[:100]))
            tenant_routes.describe(list(Tenant.objects.all()))
        counts.append(len(queries))
    assert counts[1] == counts[2]


def test_a_pool_admits_in_a_fixed_number_of_queries_and_sees_past_sessions_that_no_node_can_run(db, settings):
    settings.HAS_BUCKET = True
    host = {
        "cores": 2,
        "memory_mb": 8192,
        "disk_free_mb": 10**6,
        "classes": {"c": ""},
        "builds": {"gvisor": ["x"]},
    }
    whose = {"tenant": Tenant.objects.create(slug="t"), "owner": User.objects.create(username="owner")}

    def session(**fields):
        usual = {
            "node_id": "2-0",
            "runtime_class": "c",
            "image_digest": "i",
            "state": "queued",
            "generation": 0,
        }
        size = {"limits": LIMITS, "host_memory_mb": 1344, **LIMITS}
        return Session(**whose, **size, **usual | fields, idle_seconds=9, changed_at=timezone.now())

    counts = []
    for nodes in (2, 3, 30):
        Node.objects.bulk_create(Node(name=f"{nodes}-{number}", **host) for number in range(nodes))
        Session.objects.bulk_create(session(runtime_class="other") for _ in range(nodes))
        with CaptureQueriesContext(connection) as queries:
            assert queue.apply(session(), "2-0", usage.Usage()) == "2-0"
            assert isinstance(queue.apply(session(priority="batch"), "2-0", usage.Usage()), str)
            assert {place.waiting_for for place in queue.places().values()} == {"runtime_class"}
        counts.append(len(queries))
    assert counts[1] == counts[2]
    (last := session()).save()
    front = queue_state.waiting(placement.read(), front_only=True)
    assert [claim.id for claim in front if claim.sites.nodes] == [last.pk]


@pytest.mark.soak
def test_sessions_from_before_quotas_are_charged(transactional_db):
    first = [("sandboxes", "0001_initial")]
    old = MigrationExecutor(connection).migrate(first).apps.get_model
    try:
        whose = {
            "tenant": old("sandboxes.Tenant").objects.create(slug="old"),
            "owner": old("sandboxes.User").objects.create(username="owner"),
            "node": old("sandboxes.Node").objects.create(name="local"),
        }
        for state in ("running", "quarantined", "suspended", "ended"):
            old("sandboxes.Session").objects.create(
                **whose,
                state=state,
                limits=LIMITS | {"disk_mb": 64},
                idle_seconds=9,
                changed_at=timezone.now(),
            )
    finally:
        executor = MigrationExecutor(connection)
        executor.migrate(executor.loader.graph.leaf_nodes())
    used = usage.usage_of(Tenant.objects.get(slug="old"))
    assert (used.running, used.sessions, used.memory_mb) == (2, 3, 2048)
