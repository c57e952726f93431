"""The forms that make a template. `sessions` validates the values."""

import re
from typing import Any

from django import forms

from console.pages.base import NO_AUTOCORRECT, Form
from console.pages.session_forms import NewSessionForm
from sessions.catalog import templates
from sessions.core.actors import Actor
from sessions.models import Job, Tenant
from sessions.review import jobs

_EXAMPLE = """cp -r /input/. . && npm ci
npm run dev &
until curl -fs localhost:3000; do sleep 0.5; done"""
_LINE_BREAK = re.compile(r"(?<!\\)\n")
_IN_BACKGROUND = re.compile(r" ?(?<![&\\])&$")


def _name_field() -> forms.CharField:
    return forms.CharField(
        widget=forms.TextInput({"autofocus": True, **NO_AUTOCORRECT}),
        help_text="Use a-z, 0-9 and . _ - only. If you have a template of this name, it is replaced.",
    )


class FromCheckpointForm(Form):
    name = _name_field()


class BuildForm(NewSessionForm):
    name = _name_field()
    steps = forms.CharField(
        widget=forms.Textarea({"rows": 6, "placeholder": _EXAMPLE, "class": "mono", **NO_AUTOCORRECT}),
        help_text="One command per line, each in a new shell. End a line with \\ to continue it, "
        "or with & to leave it running in the template.",
    )
    timeout_seconds = forms.IntegerField(
        label="Time limit (seconds)", required=False, initial=jobs.DEFAULT_SECONDS, help_text="For all steps."
    )

    def __init__(self, data: Any, tenant: Tenant, actor: Actor) -> None:
        super().__init__(data, tenant, actor)
        for name in ("idle_seconds", "max_awake_seconds", "priority"):
            del self.fields[name]
        self.fields["name"].widget.attrs.pop("placeholder")
        self.fields["template"].label = "Build on a template"
        self.fields["credentials"].help_text = "For the build alone. No session gets them from the template."
        self.fields["inputs"].help_text = "They are under /input, and stay there in the template."
        self.fields["labels"].help_text = "One name=value per line."

    def begin_with(self, job: Job, actor: Actor) -> bool:
        """Fill in an earlier build. False if it has steps that a line cannot express."""
        session, steps = job.session, list(job.steps.defer("stdout", "stderr"))
        self.initial.update(session.limits, image=session.image, runtime_class=session.runtime_class)
        self.initial["inputs"] = [str(key) for key in session.inputs.values_list("pk", flat=True)]
        if session.template and (base := templates.serving(actor, session.tenant, session.template)):
            self.initial["template"] = str(base.id)
        lines = []
        for step in steps:
            command = step.run.get("command", "")
            if {"user": "user"} | step.run != {"user": "user", "command": command} or _LINE_BREAK.search(
                command
            ):
                return False
            lines.append(f"{command} &" if step.background else command)
        authority = [(step.egress, step.credentials) for step in steps]
        if not authority or any(each != authority[0] for each in authority):
            return False
        self.initial["steps"] = "\n".join(lines)
        egress, credentials = authority[0]
        # A manager must not find their own credentials ticked for steps that someone else wrote.
        self.initial["credentials"] = credentials if job.template.maker == actor.user else []
        self.initial.update(
            egress=egress, network="all" if egress is None else "listed" if egress else "none"
        )
        return True

    def clean_steps(self) -> list[dict[str, Any]]:
        lines = map(str.strip, _LINE_BREAK.split(self.cleaned_data["steps"].replace("\r\n", "\n")))
        return [
            {"command": _IN_BACKGROUND.sub("", line), "background": bool(_IN_BACKGROUND.search(line))}
            for line in lines
            if line and not line.startswith("#")
        ]
