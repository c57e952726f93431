"""Every kind of event that the source can record has a title, and the audit filter finds it."""

import ast
from pathlib import Path
from typing import get_args

import pytest

from console.pages.event_kinds import SUGGESTIONS, TITLES, search
from runtimes.protocol import events
from sessions.core import audit
from sessions.core.actors import SYSTEM
from sessions.models import Event

ROOT = Path(__file__).parents[2]
# The kinds that are put together while running, by the text of their expression.
COMPUTED = {
    "detail.pop('kind')": [each.__struct_config__.tag for each in get_args(events.Event)],
    "f'artifact_{after}'": ["artifact_approved", "artifact_rejected", "artifact_withdrawn"],
    "f'job_{state}'": ["job_succeeded", "job_failed", "job_cancelled"],
    "f'publication_{state}'": ["publication_failed", "publication_quarantined"],
    "f'session_{to}'": ["session_starting", "session_resuming"],
    "f'{subject}_refused'": ["command_refused", "terminal_refused"],
    "f\"{kind}_{('revoked' if revoked else 'reinstated')}\"": [
        f"{what}_{done}" for what in ("image", "runtime_build") for done in ("revoked", "reinstated")
    ],
}


def _values(expression, function):
    match expression:
        case ast.Constant(str(kind)):
            return [kind]
        case ast.IfExp(body=one, orelse=other):
            return _values(one, function) + _values(other, function)
        case ast.Name(name):
            (value,) = (
                each.value
                for each in ast.walk(function)
                if isinstance(each, ast.Assign)
                and name in ast.unparse(each.targets[0]).strip("()").split(", ")
            )
            texts = [each.value for each in ast.walk(value) if isinstance(each, ast.Constant)]
            return [text for text in texts if isinstance(text, str)]
    return COMPUTED[ast.unparse(expression)]


def recorded_kinds():
    """Follows the kind back from `audit.record`, through each function that passes it on."""
    calls = [
        (path.stem, function, call)
        for package in ("sessions", "console")
        for path in (ROOT / package).rglob("*.py")
        if "migrations" not in path.parts
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
        for call in ast.walk(function)
        if isinstance(call, ast.Call)
    ]
    kinds, recorders = set(), [("audit", "record", 0)]
    for home, name, position in recorders:
        for module, function, call in calls:
            bare = module == home or not name.startswith(("_", "record"))
            if isinstance(call.func, ast.Name):
                if not (bare and call.func.id == name):
                    continue
            elif getattr(call.func, "attr", "") != name or ast.unparse(call.func.value) != home:
                continue
            kind, parameters = call.args[position], [each.arg for each in function.args.args]
            if isinstance(kind, ast.Name) and kind.id in parameters:
                recorders.append((module, function.name, parameters.index(kind.id)))
            else:
                kinds.update(_values(kind, function))
    return kinds


def found_by(text):
    return set(Event.objects.filter(search(text)).values_list("kind", flat=True))


@pytest.fixture
def one_of_each(db):
    for kind in TITLES:
        audit.record(kind, None, actor=SYSTEM)


def test_each_recorded_kind_has_a_title_that_finds_it(one_of_each):
    assert recorded_kinds() == set(TITLES)
    for kind, title in TITLES.items():
        assert title in SUGGESTIONS
        assert found_by(title) == found_by(kind) == {kind}
        assert kind in found_by(" ".join(reversed(title.split())))


def test_the_filter_takes_the_words_that_people_use(one_of_each):
    for text, kinds in {
        "sign-ins": {"signed_in", "sign_in_failed", "login_link_issued"},
        "logins": {"signed_in", "sign_in_failed", "login_link_issued"},
        "revoked tokens": {"token_revoked"},
        "quota changes": {"default_quota_changed"},
        "?": set(),
    }.items():
        assert found_by(text) == kinds, text
    audit.record("tenant_changed", None, actor=SYSTEM, quota={})
    assert found_by("quota") == {"default_quota_changed", "tenant_changed"}
