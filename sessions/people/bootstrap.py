"""What a new installation starts with."""

from django.contrib.auth.hashers import make_password
from django.db import transaction

from sessions.core import locks
from sessions.core.actors import SYSTEM
from sessions.models import Role, Tenant, User
from sessions.people import members, tenants
from sessions.people.users import OPERATOR_NAME

FIRST_TENANT = "default"


@transaction.atomic
def ensure_first_run() -> User:
    """Return the operator. The first tenant is made only along with them, so a deleted one stays gone."""
    locks.hold(locks.PEOPLE)
    operator, is_new = User.objects.get_or_create(
        username=OPERATOR_NAME,
        defaults={"is_superuser": True, "is_staff": True, "password": make_password(None)},
    )
    if is_new:
        tenant = tenants.create_tenant(
            FIRST_TENANT, actor=SYSTEM, exports=Tenant.Exports.OPEN, self_review=True
        )
        members.add_person(tenant, OPERATOR_NAME, Role.MANAGER, actor=SYSTEM)
    return operator
