import pytest

from tests.client import eventually, refusal


def test_state_carries_over_within_one_shell(session):
    session.sh("cd /tmp; x=1; declare -a list=(a b); f() { echo called; }", shell="one")
    assert session.sh("echo $PWD $x ${list[1]}; f", shell="one") == "/tmp 1 b\ncalled"
    assert session.sh("echo $PWD ${x:-unset}", shell="two") == "/workspace unset"
    session.sh("true", shell="one", cwd="/etc", env={"Y": "it's $y"})
    assert session.sh("echo $PWD $Y", shell="one") == "/etc it's $y"
    assert session.sh("printf 'no newline!'; sleep 600 &", shell="one") == "no newline!"
    assert session.sh("tr a-z A-Z", shell="one", stdin="input") == "INPUT"
    assert session.sh("cat", shell="one") == ""


def test_a_shell_survives_what_agents_really_type(session):
    session.sh("kept=yes", shell="s")
    for mistake, exit_code in [
        ("if then", 2),
        ("echo 'never closed", 2),
        ("no-such-program", 127),
        ("echo ${nothing:?}", 1),
        ("exec >/dev/null 2>&1 </dev/null", 0),
        ("PATH=/nowhere PS1=x PROMPT_COMMAND='echo 1 2'; echo() { :; }", 0),
        ("set -o noclobber", 0),
        ("return 4", 4),
    ]:
        assert session.run(mistake, shell="s")["exit_code"] == exit_code, mistake
        assert session.sh("printf $kept", shell="s") == "yes", mistake


def test_a_shell_that_exits_is_replaced(session):
    assert session.run("x=1; exit 5", shell="s")["exit_code"] == 5
    assert session.sh("echo ${x:-fresh}", shell="s") == "fresh"
    assert session.run("set -e; false; echo went on", shell="s")["stdout"] == ""
    assert session.sh("echo again", shell="s") == "again"


@pytest.mark.parametrize(
    "stuck", ["sleep 600", "while :; do :; done", "f() { sleep 600; echo on; }; f", "read line"]
)
def test_cancel_keeps_the_shell_and_skips_the_rest(session, stuck):
    command = session.start(f"x=kept; echo began; {stuck}; touch rest", shell="s", stdin=True)
    eventually(lambda: session.ok("GET", f"/commands/{command['id']}")["stdout"])
    busy = session.request("POST", "/commands", json={"command": "true", "shell": "s"})
    assert refusal(busy) == (409, "shell_busy")
    assert session.ok("POST", f"/commands/{command['id']}/cancel")["state"] == "cancelled"
    assert session.sh("echo $x; ls", shell="s") == "kept"
