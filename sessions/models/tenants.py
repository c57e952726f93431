from django.contrib.auth.models import AbstractUser
from django.db import models


class User(AbstractUser):
    """A person, or a service member. An operator is a superuser.

    A service member is stored as `tenant/name`, so that one tenant cannot take or probe another's names.
    """

    # Rises with each deactivation, which ends every browser login made before it.
    login_generation = models.PositiveIntegerField(default=0)

    def get_session_auth_hash(self) -> str:
        """Django ends a login whose stored copy of this differs."""
        of_password = super().get_session_auth_hash()
        return f"{of_password}.{self.login_generation}" if self.login_generation else of_password

    @property
    def inactive_tenants(self) -> "models.QuerySet[Tenant]":
        return Tenant.objects.filter(members__user=self, active=False).order_by("slug")

    @property
    def is_service(self) -> bool:
        return "/" in self.username

    @property
    def name(self) -> str:
        """What the user is called within a tenant."""
        return self.username.rpartition("/")[2]


class Tenant(models.Model):
    class Exports(models.TextChoices):
        REVIEWED = "reviewed"
        OPEN = "open"

    slug = models.SlugField(max_length=63, unique=True)
    active = models.BooleanField(default=True)
    exports = models.CharField(max_length=16, choices=Exports, default=Exports.REVIEWED)
    # A session's owner may approve its artifacts.
    self_review = models.BooleanField(default=False)
    # Artifacts with no findings are approved as they are published.
    auto_approve = models.BooleanField(default=False)
    # Only the fields that differ from the default quota.
    quota = models.JSONField(default=dict)
    # The classes that it may use, with its default first. Null is the installation's default alone.
    runtime_classes = models.JSONField(null=True)
    artifact_bytes = models.PositiveBigIntegerField(default=0)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.slug

    @property
    def has_manager(self) -> bool:
        return self.members.filter(Member.IN_CHARGE).exists()


class Role(models.TextChoices):
    MEMBER = "member"
    REVIEWER = "reviewer"
    MANAGER = "manager"


class Member(models.Model):
    # A manager who can sign in. A service member cannot review, and is stranded if its token is lost.
    IN_CHARGE = models.Q(role=Role.MANAGER, user__is_active=True) & ~models.Q(user__username__contains="/")

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="members")
    user = models.ForeignKey(User, models.CASCADE, related_name="memberships")
    role = models.CharField(max_length=16, choices=Role, default=Role.MEMBER)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["tenant", "user"], name="one_membership_per_tenant")]

    def __str__(self) -> str:
        return f"{self.user.name} in {self.tenant}"
