"""A tenant's members, invitations and service members."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from console.api.invitations import link_for
from console.pages.base import Form, UserRequest, once, page, post_data, refusals_as_messages, render_page
from console.pages.member_forms import RoleForm
from sessions.core import access, locks
from sessions.models import Member, Role, Session, Tenant
from sessions.people import invitations, managers, members, transfers


class InviteForm(Form):
    prefix = "invite"
    note = forms.CharField(label="Invitee", required=False, max_length=invitations.MAX_NOTE_LENGTH)
    role = forms.ChoiceField(choices=Role.choices)


class ServiceForm(Form):
    prefix = "service"
    username = forms.CharField(label="Name", widget=forms.TextInput({"placeholder": "ci"}))
    role = forms.ChoiceField(choices=[choice for choice in Role.choices if choice[0] != Role.REVIEWER])


class PersonForm(Form):
    prefix = "person"
    username = forms.CharField(label="User name")
    role = forms.ChoiceField(choices=Role.choices)


class RemovalForm(Form):
    transfer_to = forms.ChoiceField(label="Transfer their sessions to", required=False)

    def __init__(self, data: Any, removed: Member) -> None:
        super().__init__(data)
        recipients = transfers.heirs_in(removed.tenant).exclude(pk=removed.pk)
        names = sorted(recipient.user.name for recipient in recipients)
        self.set_choices("transfer_to", [*zip(names, names, strict=True), ("", "Nobody: suspend them")])


def _members_page(request: UserRequest, tenant: Tenant, status: int = 200, **context: Any) -> HttpResponse:
    listed = sorted(members.members_of(tenant), key=lambda one: (one.user.is_service, one.user.name.lower()))
    edited = context.get("edited_role")
    context = {
        "members": [
            (one, edited if edited and edited.instance == one else RoleForm(None, one)) for one in listed
        ],
        "roles": Role.choices,
        "invite_form": InviteForm(),
        "service_form": ServiceForm(),
        "person_form": PersonForm(),
    } | context
    if access.manages(request.actor, tenant):
        context["invitations"] = invitations.invitations_for(request.actor, tenant).order_by("-created_at")
        context["former_members"] = transfers.former_members(tenant, actor=request.actor).order_by("username")
    return render_page(request, "people/members.html", tenant, status=status, **context)


@page("GET")
def list_members(request: UserRequest, slug: str) -> HttpResponse:
    return _members_page(request, access.tenant_for(request.actor, slug))


@page("POST")
def invite(request: UserRequest, slug: str) -> HttpResponse:
    tenant = access.tenant_for(request.actor, slug, manage=True)
    form = InviteForm(request.POST)
    if form.is_valid():
        with form.refusals_as_errors():
            _, secret = invitations.invite(
                tenant, actor=request.actor, once=once(request), **form.cleaned_data
            )
            if secret:
                return _members_page(request, tenant, new_link=link_for(secret))
            messages.info(
                request, "That link was shown once already. If it is lost, revoke it and make another."
            )
            return redirect("members", slug)
    return _members_page(request, tenant, form.status, invite_form=form)


@page("POST")
def revoke_invitation(request: UserRequest, slug: str, invitation_id: str) -> HttpResponse:
    invitation = invitations.invitation_for(
        request.actor, access.tenant_for(request.actor, slug), invitation_id
    )
    invitations.revoke_invitation(invitation, actor=request.actor)
    messages.success(request, "Revoked the invitation.")
    return redirect("members", slug)


@page("POST")
def add_service(request: UserRequest, slug: str) -> HttpResponse:
    tenant = access.tenant_for(request.actor, slug, manage=True)
    form = ServiceForm(request.POST)
    if form.is_valid():
        name, role = form.cleaned_data["username"], form.cleaned_data["role"]
        with form.refusals_as_errors():
            members.add_service(tenant, name, role, actor=request.actor, once=once(request))
            messages.success(request, f"Added the service member {name}. Issue it a token under Tokens.")
            return redirect("members", slug)
    return _members_page(request, tenant, form.status, service_form=form)


@page("POST")
def add_person(request: UserRequest, slug: str) -> HttpResponse:
    tenant = access.tenant_for(request.actor, slug, manage=True)
    access.require_operator(request.actor)
    form = PersonForm(request.POST)
    if form.is_valid():
        with form.refusals_as_errors():
            member = members.add_person(tenant, actor=request.actor, once=once(request), **form.cleaned_data)
            name = member.user.name
            link_hint = (
                f" They have no password yet: run “stockade login-link {name}” and send them the link."
            )
            messages.success(
                request, f"Added {name}.{'' if member.user.has_usable_password() else link_hint}"
            )
            return redirect("members", slug)
    return _members_page(request, tenant, form.status, person_form=form)


@page("POST")
def change_role(request: UserRequest, slug: str, username: str) -> HttpResponse:
    member = access.member_for(access.tenant_for(request.actor, slug, manage=True), username)
    form = RoleForm(request.POST, member)
    if form.is_valid():
        with form.refusals_as_errors():
            member = form.save(
                lambda changes: members.change_role(
                    member, changes.get("role", member.role), actor=request.actor
                ),
                locks.PEOPLE,
            )
            messages.success(request, f"{member.user.name} is now a {member.role}.")
            return redirect("members", slug)
    return _members_page(request, member.tenant, form.status, edited_role=form)


@page("GET", "POST")
def remove_member(request: UserRequest, slug: str, username: str) -> HttpResponse:
    tenant = access.tenant_for(request.actor, slug, manage=True)
    member = access.member_for(tenant, username)
    form = RemovalForm(post_data(request), member)
    if form.is_valid():
        with form.refusals_as_errors():
            members.remove_member(
                member, actor=request.actor, transfer_to=form.cleaned_data["transfer_to"] or None
            )
            messages.success(request, f"{member.user.name} is no longer a member of {tenant}.")
            has_left = member.user == request.user and not request.actor.is_operator
            return redirect("/") if has_left else redirect("members", slug)
    owned = access.sessions_for(request.actor).filter(tenant=tenant, owner=member.user)
    return render_page(
        request,
        "people/remove_member.html",
        tenant,
        status=form.status,
        form=form,
        member=member,
        is_last_manager=tenant in managers.managed_only_by(member.user),
        session_count=owned.exclude(state=Session.State.ENDED).count(),
    )


@page("POST")
def transfer_sessions(request: UserRequest, slug: str, username: str) -> HttpResponse:
    tenant, heir = access.tenant_for(request.actor, slug, manage=True), request.POST.get("transfer_to", "")
    transfers.former_owners_named(tenant, username, actor=request.actor)
    with refusals_as_messages(request):
        transfers.transfer_from_former(tenant, username, heir, actor=request.actor)
        messages.success(request, f"{heir} now owns the sessions of {username}.")
    return redirect("members", slug)
