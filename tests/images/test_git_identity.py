import random
import subprocess

from runtimes.gateway import tool_env
from tests.checkpoints.support import fork
from tests.client import Session, eventually

COMMIT = "git commit -q --allow-empty -m Note && git log -1 --format='%an <%ae>, %cn'"


def identity_of(member):
    return f"{member.username} <{member.username}@stockade.invalid>, {member.username}"


def test_commits_are_by_the_current_owner_unless_the_user_has_said_otherwise(stack, owner, session):
    assert session.sh(f"git init -q; {COMMIT}", shell="s") == identity_of(owner)

    heir = stack.member(owner.tenant, "manager")
    stack.operator.ok(
        "DELETE", f"/tenants/{owner.tenant}/members/{owner.username}?transfer_to={heir.username}"
    )
    session = Session(heir, session.id)
    eventually(lambda: session.sh(COMMIT, shell="s") == identity_of(heir))

    other = stack.member(owner.tenant)
    session.ok("PUT", f"/shares/{other.username}", access="control")
    (copy,) = fork(session, other)
    assert copy.sh(COMMIT, shell="s") == identity_of(other)

    own = "sudo git config --system user.name Ada; git config --global user.email ada@example.com"
    assert copy.sh(f"{own}; {COMMIT}") == "Ada <ada@example.com>, Ada"


def test_git_reads_any_name_as_text():
    chance = random.Random(1)
    for _ in range(30):
        name = "".join(chance.choices([*'"\\#;[]= \n\0@é', "[core]", "a"], k=8))
        listing = subprocess.run(
            ["git", "config", "--file=-", "--list", "--null"],
            input=tool_env.git_identity(name),
            capture_output=True,
            encoding="utf-8",
            check=True,
        ).stdout
        text = name.replace("\n", "").replace("\0", "")
        address = text if "@" in text else f"{text}@stockade.invalid"
        assert listing == f"user.name\n{text}\0user.email\n{address}\0"
