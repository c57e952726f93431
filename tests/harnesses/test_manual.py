"""Each example of docs/harnesses.md is run as it is written."""

import re

import pytest

from tests.stack import ROOT

SECTIONS = dict(
    re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/harnesses.md").read_text(), re.M | re.S)
)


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
    language, code = re.search(r"```(python|sh)\n(.*?)```", SECTIONS[heading], re.S).groups()
    shell("mkdir project; echo 'echo hello' > project/build.sh; seq 3 > numbers.txt")
    assert printed in shell(code if language == "sh" else 'python -c "$CODE"', CODE=code).stdout
    assert saved is None or (shell.folder / saved).read_text() == printed
