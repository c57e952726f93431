"""An idle worker asks once whether there is anything to do. What it then does is tested with each subject."""

from datetime import timedelta

from django.utils import timezone

from console.worker import backlogs
from console.worker.application import BUCKET_SCHEDULE_SECONDS, SCHEDULE_SECONDS
from sessions.models import Blob, Tenant, TenantImage, Transfer
from sessions.nodes.node import all_nodes


def test_a_task_is_sent_only_while_it_has_work(db, django_assert_num_queries):
    def sent():
        return {task for task in backlogs.KINDS if backlogs.may_have_work(task)}

    assert backlogs.KINDS.keys() < (SCHEDULE_SECONDS | BUCKET_SCHEDULE_SECONDS).keys()
    with django_assert_num_queries(len(backlogs.KINDS)):
        assert sent() == set()
        assert backlogs.may_have_work("reconcile")
    tenant = Tenant.objects.create(slug="busy")
    Transfer.objects.create(tenant_id=tenant.pk, expires_at=timezone.now() + timedelta(minutes=1))
    assert sent() == set()
    Transfer.objects.update(expires_at=timezone.now() - timedelta(seconds=1))
    assert sent() == {"free_storage"}
    Transfer.objects.all().delete()
    Blob.objects.create(tenant_id=tenant.pk, sha256="0", size=1, unused=True)
    TenantImage.objects.create(tenant=tenant, name="new", node=all_nodes()[0])
    assert sent() == {"free_storage", "advance_images"}
