import os
import subprocess

import pytest

from tests import host_programs


def refused(stack, *arguments):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        stack.cli(*arguments)
    assert "Traceback" not in failure.value.stderr
    return failure.value.stderr


def with_client_programs(folder):
    """A PATH that has the pg_dump and pg_restore of the tests' server."""
    for name in ("pg_dump", "pg_restore"):
        host_programs.wrapped(name, folder / "programs")
    return {"PATH": f"{folder / 'programs'}{os.pathsep}{os.environ['PATH']}"}


def with_stand_in(folder, name, script, env):
    """`env`, in which a shell script comes before that program."""
    (program := folder / "stand-ins" / name).parent.mkdir(exist_ok=True)
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return env | {"PATH": f"{program.parent}{os.pathsep}{env['PATH']}"}
