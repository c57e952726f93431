"""A tenant's jobs, and each one's steps, logs and results."""

from typing import Any

from django.conf import settings
from django.db.models import Count
from django.http import HttpResponse
from django.shortcuts import redirect, render

from console.api.jobs import queue_places
from console.pages.base import UserRequest, is_fetch, page, paginate, refusals_as_messages, render_page
from console.pages.session_search import search_sessions
from sessions.core import access
from sessions.core.access import Can, tenant_for
from sessions.models import Job
from sessions.review import artifacts, jobs

RESULTS_SHOWN = 20


@page("GET")
def list_jobs(request: UserRequest, slug: str) -> HttpResponse:
    tenant = tenant_for(request.actor, slug)
    found = jobs.jobs_for(request.actor).filter(session__tenant=tenant).defer("publication__skipped")
    if query := request.GET.get("q"):
        found = found.filter(session__in=search_sessions(tenant.sessions.all(), query))
    rows = paginate(request, found.annotate(step_count=Count("steps")), order="-created_at")
    rows["items"] = list(zip(rows["items"], queue_places(rows["items"]), strict=True))
    context: dict[str, Any] = {"rows": rows, "public_url": settings.PUBLIC_URL}
    if is_fetch(request):
        return render(request, "jobs/rows.html", context | {"tenant": tenant})
    return render_page(request, "jobs/list.html", tenant, **context)


@page("GET")
def show_job(request: UserRequest, job_id: str) -> HttpResponse:
    job = jobs.job_for(request.actor, job_id)
    unfinished = job.state in Job.UNFINISHED
    context: dict[str, Any] = {
        "job": job,
        "place": queue_places([job])[0],
        "steps": jobs.view_steps(job),
        "unfinished": unfinished,
        "may_cancel": unfinished and access.level_of(request.actor, job.session) >= Can.OWN,
    }
    if publication := job.publication:
        context |= {
            "results": publication.artifacts.order_by("path")[:RESULTS_SHOWN],
            "result_count": publication.artifacts.count(),
            "downloadable": artifacts.count_downloadable(publication),
        }
    if is_fetch(request):
        return render(request, "jobs/parts.html", context)
    return render_page(request, "jobs/job.html", job.session.tenant, **context)


@page("POST")
def cancel_job(request: UserRequest, job_id: str) -> HttpResponse:
    job = jobs.job_for(request.actor, job_id, need=Can.OWN)
    with refusals_as_messages(request):
        jobs.cancel_job(job, actor=request.actor)
    return redirect("job", job.id)
