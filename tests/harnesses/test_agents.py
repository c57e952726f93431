"""docs/agents.md, followed with Claude Code and Codex from npm and with stand-ins for their models."""

import re
from pathlib import Path

import pytest

from runtimes.images.image_store import ImageStore
from tests.client import Session
from tests.egress.repositories import file_server
from tests.egress.support import denials
from tests.harnesses.stand_in_model import model_server
from tests.stack import ROOT, Stack, shared_store
from tests.work import registry

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]

KEYS = {"ANTHROPIC_API_KEY": "real-anthropic-key", "OPENAI_API_KEY": "real-openai-key"}
UP, DOWN = "\x1b[A", "\x1b[B"
# The tutorial's, but it stops at a refusal.
API = """api() { curl -s --fail-with-body -H "Authorization: Bearer $STOCKADE_TOKEN" "$STOCKADE_URL/api/v1$1" "${@:2}"; }
"""


@pytest.fixture
def models():
    with (
        model_server("anthropic", KEYS["ANTHROPIC_API_KEY"]) as anthropic,
        model_server("openai", KEYS["OPENAI_API_KEY"]) as openai,
    ):
        yield {"api.anthropic.com": anthropic, "api.openai.com": openai}


@pytest.fixture
def stack(tmp_path):
    """An installation whose only package mirror has the two agents."""
    with file_server("mirror", [None]) as mirror:
        mirror.files |= registry.files(mirror.url, Path(__file__).with_name("agents"))
        (tmp_path / "sources.list").write_text(f"deb {mirror.url}/debian stable main")
        stack = Stack()
        # Now, while it still has the host's own mirrors.
        if not ImageStore(shared_store()).named("dev"):
            stack.cli("image", "build", "dev")
        stack.env = {
            name: value for name, value in stack.env.items() if name.lower() != "npm_config_registry"
        }
        stack.env |= {
            "NPM_CONFIG_REGISTRY": mirror.url,
            "PIP_INDEX_URL": f"{mirror.url}/simple",
            "TEST_APT_FOLDER": str(tmp_path),
        }
        with stack:
            yield stack
            assert "Traceback" not in stack.log


@pytest.fixture
def owner(stack):
    """Only the operator may allow hosts on loopback."""
    return stack.operator


def commands_of_page(models):
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.S))
    for host, model in models.items():
        script = script.replace(f'"host": "{host}"', f'"host": "{model.host}", "port": {model.port}')
        script = script.replace(host, model.authority)
    return API + script.replace("/egress-rules -d '{", """/egress-rules -d '{"private": true, """)


def choose_yes(terminal, key):
    chosen = "\N{HEAVY RIGHT-POINTING ANGLE QUOTATION MARK ORNAMENT} Yes"
    terminal.type(key)
    terminal.shows(chosen)
    terminal.type("\r")


def test_both_agents_work_without_seeing_their_keys(owner, models, shell):
    printed = shell(commands_of_page(models), **KEYS).stdout
    (found,) = owner.ok("GET", "/sessions?name=work")["items"]
    session = Session(owner, found["id"])
    outcome = session.sh("echo ran-42-$ANTHROPIC_API_KEY-$OPENAI_API_KEY")
    assert re.fullmatch(r"ran-42(-stockade_[0-9a-f]{32}){2}", outcome)
    assert printed.count(f"It printed {outcome}") == 2
    assert session.sh("cat ran") == f"{outcome}\n{outcome}"

    claude = session.terminal(cols=160, rows=40)
    claude.type("claude --dangerously-skip-permissions\r")
    for question, key in (("Trust this", DOWN), ("use this API key", UP), ("accept all", DOWN)):
        claude.shows(question)
        choose_yes(claude, key)
    claude.shows("bypass permissions on")
    codex = session.terminal(cols=160, rows=40)
    codex.type("codex\r")
    codex.shows("YOLO mode")
    for terminal in (claude, codex):
        terminal.type("Write a greeting")
        terminal.shows("Write a greeting")
    # Both go on after a sleep, with new connections.
    assert session.suspend(wait_seconds=200)["kept"] == "snapshot"
    for terminal in (claude, codex):
        terminal.type("\r")
        terminal.shows(f"It printed {outcome}")

    assert [model.keys for model in models.values()] == [{key} for key in KEYS.values()]
    # They also ask for hosts of their makers' own, which the gateway refuses by name.
    assert {reason for _, reason in denials(owner)} <= {"no_rule"}
