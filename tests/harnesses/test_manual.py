"""The manual's examples are run as they are written, and its links are followed."""

import re

import pytest

from tests.stack import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")])


def sections(page):
    return dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / page).read_text(), re.M | re.S))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    ("heading", "printed", "saved"),
    [
        ("Python", "6\n", "total.txt"),
        ("The command line", "hello\n", "results/result.txt"),
        ("MCP", "42\n", None),
        ("E2B", "hello\n", None),
    ],
)
def test_an_example(stack, owner, shell, heading, printed, saved):
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", auto_approve=True)
    section = sections("docs/harnesses.md")[heading]
    language, code = re.search(r"```(python|sh)\n(.*?)```", section, re.S).groups()
    shell("mkdir project; echo 'echo hello' > project/build.sh; seq 3 > numbers.txt")
    assert printed in shell(code if language == "sh" else 'python -c "$CODE"', CODE=code).stdout
    assert saved is None or (shell.folder / saved).read_text() == printed


def test_the_tutorial(stack, shell):
    """From its second step. `auto_approve` stands in for the reader's click."""
    manager = stack.member(stack.tenant(auto_approve=True), "manager")
    _, *steps = sections("docs/tutorial.md").values()
    script = "".join(re.findall(r"```sh\n(.*?)```", "".join(steps), re.S))
    printed = shell(script, STOCKADE_TOKEN=manager.token).stdout
    assert printed.startswith("user\n/workspace\n")
    assert re.search(r"^42\n.*Running .*http\.server", printed, re.M)
    assert "No rule allows api.example.com" in printed
    assert re.search(r"^stockade_[0-9a-f]{32}$", printed, re.M)
    assert "my-real-secret" not in printed
    assert (shell.folder / "results/report.txt").read_text() == "total: 42\n"


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
