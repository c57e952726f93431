import uuid

from django.db import models

from sessions.models.tenants import Member, Role, Tenant, User


class Identity(models.Model):
    """Ties an account to one subject of an OpenID Connect provider."""

    class Lockout(models.TextChoices):
        REFUSED = "refused", "The provider refused them"
        UNCONFIRMED = "unconfirmed", "The provider has not confirmed them for too long"
        GROUPS_UNKNOWN = "groups_unknown", "The provider did not list their groups"
        OFFBOARDED = "offboarded", "Off-boarded after the provider refused them"

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    user = models.OneToOneField(User, models.CASCADE, related_name="identity")
    issuer = models.CharField(max_length=500)
    subject = models.CharField(max_length=255)
    # The refresh token, if the provider gave one.
    sealed = models.TextField(default="")
    # Rises with each sign-in, so that a check that began before it cannot undo it.
    generation = models.PositiveIntegerField(default=0)
    confirmed_at = models.DateTimeField()
    check_at = models.DateTimeField(db_index=True)
    # Why the last check got no answer.
    failure = models.TextField(default="")
    # Set only while the account is inactive on the provider's word. It can undo no other deactivation.
    lockout = models.CharField(max_length=16, choices=Lockout, default="")
    locked_at = models.DateTimeField(null=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["issuer", "subject"], name="one_account_per_subject")]

    def __str__(self) -> str:
        return f"identity of {self.user.name}"


class GroupMapping(models.Model):
    """Gives everyone in one of the provider's groups a role in a tenant."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    group = models.CharField(max_length=255)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="group_mappings")
    role = models.CharField(max_length=16, choices=Role)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["group", "tenant"], name="one_role_per_group")]

    def __str__(self) -> str:
        return f"{self.group} in {self.tenant}"


class GroupRole(models.Model):
    """Marks a membership whose role comes from a group."""

    member = models.OneToOneField(Member, models.CASCADE, related_name="group_role")
    group = models.CharField(max_length=255)
    # What they go back to without the group. Empty if they would not be a member.
    role_by_hand = models.CharField(max_length=16, choices=Role, default="")

    def __str__(self) -> str:
        return f"{self.member} through {self.group}"
