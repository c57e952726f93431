"""The page for accepting an invitation."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from console.pages.base import Form, page, post_data
from console.pages.signin import NewPasswordForm, log_in, username_field
from sessions.core import bearer
from sessions.core.actors import Actor
from sessions.models import User
from sessions.people import invitations


class NewPersonForm(NewPasswordForm):
    username = username_field("Letters, digits and . _ @ + -. Your teammates will see it.")
    field_order = ["username"]


@page("GET", "POST", public=True)
def accept_invitation(request: HttpRequest, secret: str) -> HttpResponse:
    # Back, after joining, comes to a link that is spent.
    joined = f"joined {bearer.digest(secret)}"
    if joined in request.session:
        return redirect(request.session[joined])
    invitation = invitations.open_invitation(secret)
    user = request.user if isinstance(request.user, User) else None
    form = Form(post_data(request)) if user else NewPersonForm(post_data(request))
    if form.is_valid():
        home, typed = f"/?tenant={invitation.tenant.slug}", form.cleaned_data
        with form.refusals_as_errors():
            if user:
                invitations.accept(secret, actor=Actor(user))
                response: HttpResponse = redirect(home)
            else:
                member = invitations.accept_as_new_person(secret, typed["username"], typed["password"])
                response = log_in(request, member.user, home)
            request.session[joined] = home
            messages.success(request, f"You have joined {invitation.tenant} as a {invitation.role}.")
            return response
    context = {"form": form, "invitation": invitation}
    return render(request, "people/invitation.html", context, status=form.status)
