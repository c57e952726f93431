"""The operator's own tokens."""

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from console.pages.base import UserRequest, paginate, render_page
from sessions.people import tokens


def list_tokens(request: UserRequest) -> HttpResponse:
    rows = paginate(request, tokens.tokens_for(request.actor, None), order="-created_at")
    return render_page(request, "admin/tokens.html", rows=rows)


def revoke_token(request: UserRequest, token_id: str) -> HttpResponse:
    tokens.revoke_token(tokens.token_for(request.actor, None, token_id), actor=request.actor)
    messages.success(request, "Revoked the token.")
    return redirect("admin:tokens")
