"""Building a template from steps, and its log. A build is a job that is saved in place of publishing."""

import uuid
from typing import Any

from sessions.catalog import templates as catalog
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Invalid
from sessions.core.idempotency import Once, without_key
from sessions.lifecycle import operations, templates
from sessions.models import Job, Session, Template, Tenant
from sessions.review import jobs
from sessions.work import commands

MAX_STEPS = 100


def build_template(
    tenant: Tenant,
    name: str,
    *,
    actor: Actor,
    steps: list[dict[str, Any]],
    memory: bool = True,
    labels: dict[str, str] | None = None,
    replaces: str | None = None,
    template_id: uuid.UUID | None = None,
    once: Once | None = None,
    wait_seconds: float = operations.WAIT_SECONDS,
    **job_fields: Any,
) -> Template:
    """It also takes the arguments of `jobs.prepare_job`. A step may have `background`."""
    if not 0 < len(steps) <= MAX_STEPS:
        raise Invalid("steps", f"A build has 1 to {MAX_STEPS} steps.")
    title = f"Build of {catalog.checked_name(name)}"[:100]
    make_job = jobs.prepare_job(
        tenant, actor=actor, steps=steps, builds_template=True, name=title, **job_fields
    )

    def create() -> Template:
        # First, since making the session claims a spare sandbox.
        template = templates.add_version(
            tenant, name, actor=actor, labels=labels, replaces=replaces, template_id=template_id
        )
        template.job = job = make_job()
        template.env = job.session.env
        template.saves_memory = memory and job.session.keeps == Session.Kept.SNAPSHOT
        if not template.saves_memory and (step := job.steps.filter(background=True).first()):
            cause = (
                f"the class {job.session.runtime_class} keeps only files" if memory else "`memory` is false"
            )
            raise Invalid(f"steps.{step.number - 1}.background", f"Its program would be lost, since {cause}.")
        template.save(update_fields=["job", "env", "saves_memory"])
        return template

    template = (once or without_key(actor)).make(Template, create)[0]
    assert template.job
    operations.settle(template.job.session, 0)
    return wait_for(template, wait_seconds)


def wait_for(template: Template, seconds: float) -> Template:
    """The template as it then stands. Raises NotFound if it was deleted meanwhile."""
    if template.state != Template.State.BUILDING or not template.job:
        return template
    jobs.wait_for(template.job, seconds)
    return catalog.template_by_id(SYSTEM, template.id)


def view_steps(template: Template, actor: Actor) -> list[dict[str, Any]]:
    """Sharing a template does not share its steps, whose output was fetched with its maker's credentials."""
    return jobs.view_steps(template.job) if template.job and catalog.may_change(actor, template) else []


def read_log(template: Template, offset: int, *, actor: Actor) -> list[str]:
    """The lines from that one on, as safe text. A line never changes, and never moves."""
    catalog.require_may_change(actor, template)
    if not (job := template.job):
        return []
    lines, ended = [], job.state not in Job.UNFINISHED
    steps = jobs.view_steps(job)[: job.begun]
    for step in steps:
        title = f"Step {step['number']}{', in the background' if step['background'] else ''}"
        lines += _lines(f"{title}: {step['name'] or step['command']}")
        if step["background"]:
            continue
        if ended or step["number"] < job.begun:
            lines += _lines(step["stdout"]) + _lines(step["stderr"])
        elif step["stdout_bytes"] <= commands.PREVIEW_BYTES // 2:
            # Past that, its lines may yet be left out from between its start and its end.
            lines += step["stdout"].split("\n")[:-1]
    for step in steps:
        if ended and step["background"] and (output := _lines(step["stdout"]) + _lines(step["stderr"])):
            lines += [f"Output of step {step['number']}:", *output]
    return lines[offset:]


def _lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []
