"""Which spares are wanted."""

from collections import Counter
from datetime import timedelta

from django.utils import timezone

from sessions.capacity import spare_demand
from sessions.catalog import available
from sessions.models import Node, Session, TenantImage
from tests.people.conftest import cast  # noqa: F401


def test_the_pool_follows_bursts_within_its_limit_and_tenants_take_turns(cast, settings):  # noqa: F811
    def create(count, memory_mb, who=("member", "acme"), *, ago=0, apart=0, digest="sha256:0", **fields):
        for number in range(count):
            Session.objects.filter(pk=cast.session(*who).pk).update(
                image="default",
                image_digest=digest,
                runtime_class="gvisor",
                runtime={"driver": "gvisor"},
                limits=available.default_limits() | {"memory_mb": memory_mb},
                created_at=timezone.now() - timedelta(seconds=ago + number * apart),
                **fields,
            )

    def wanted():
        return Counter(kind.limits.memory_mb for kind in spare_demand.wanted())

    settings.SPARES, settings.MAX_SPARES, settings.RUNTIMES = 2, 10, ["gvisor"]
    create(1, 200)
    create(5, 300, ago=301)
    create(5, 400, placeholder_seed="0" * 32)
    TenantImage.objects.create(node=Node.objects.get(), name="own", digest="sha256:1")
    create(5, 700, digest="sha256:1")
    assert wanted() == {1024: 2}
    create(3, 500, ago=100, apart=30)
    create(4, 1024, ago=60)
    assert wanted() == {1024: 4, 500: 1}

    create(30, 600, ("outsider", "rival"))
    assert wanted().total() == 10
    assert wanted()[1024] == 4
    settings.SPARES = 0
    assert wanted() == {}
