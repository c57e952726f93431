"""E2B's build instructions, as the steps of a template's build."""

import posixpath
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from string import Template
from typing import Any

from console.e2b.callers import HOMES
from console.e2b.schemas import Schema, unsupported
from sessions.core import validation
from sessions.core.errors import Invalid

READY_SECONDS = 600

_VARIABLE_OR_SPECIAL = re.compile(
    r'(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*(?::[-+][^}$`"\\\']*)?\})|[$`"\\]', re.ASCII
)
# What `wait_for_port` sends. The default image has no `ss`.
_PORT_CHECK = re.compile(r'\[ -n "\$\(ss -Htuln sport = :(\d{1,5})\)" \]')
_MAKE_FOLDER = """\
make_folder() { [ -d "$1" ] || { make_folder "$(dirname "$1")"; mkdir "$1"; chown "$owner" "$1"; }; }
"""
# As in a Dockerfile, a folder gives its contents, and folders that exist keep their owner and mode.
_COPY = """\
set -eo pipefail; shopt -s globstar dotglob nullglob
cd "$(mktemp -d -p /var/tmp)"; trap "rm -rf $PWD" EXIT
tar -xf "$archive"; chown -hR "$owner" .; [ -z "$mode" ] || chmod -R "$mode" .
IFS=; matches=(./$source)
for each in "${matches[@]}"; do
    if [ -d "$each" ] && [ ! -L "$each" ]; then
        make_folder "$target"
        tar -C "$each" -c . | tar -C "$target" -x --no-overwrite-dir --keep-directory-symlink
    else
        if [[ $target == */ || ${#matches[@]} -gt 1 ]]; then make_folder "$target"; fi
        make_folder "$(dirname "$target")"; cp -a --remove-destination "$each" "$target"
    fi
done
"""


class Instruction(Schema):
    type: str
    args: list[str] = []
    files_hash: str = ""
    # Every step runs in every build, so there is no cache to skip.
    force: bool | None = None
    force_upload: bool | None = None


def _user(name: str) -> str:
    user = {"0": "root", "1000": "user"}.get(account := name.partition(":")[0], account)
    if user not in HOMES:
        raise unsupported(f"the user {name[:100]!r}, or any but user and root")
    return user


def _with_variables(text: str) -> str:
    """One word for bash, in which only variables are expanded."""
    return '"' + _VARIABLE_OR_SPECIAL.sub(lambda found: found[1] or f"\\{found[0]}", text) + '"'


def _assignments(**values: str) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in values.items()) + "\n"


@dataclass
class Plan:
    """`archive_for` gives the path, in the sandbox, of the files that were uploaded under a hash."""

    archive_for: Callable[[str], str]
    user: str = "user"
    workdir: str | None = None
    steps: list[dict[str, Any]] = field(default_factory=list)
    # Left to bash, since a value may use the image's own variables, such as PATH.
    _exports: str = ""
    _variables: dict[str, str] = field(default_factory=dict)

    def add(self, instruction: Instruction) -> None:
        match instruction.type, instruction.args:
            case "RUN", [command, *user] if len(user) <= 1:
                self._run(f"RUN {command}", command, user=_user(user[0]) if user else self.user)
            case "USER", [name]:
                self.user = _user(self._expand(name))
            case "WORKDIR", [path]:
                self.workdir = posixpath.normpath(self._path(path))
                script = f"{_assignments(owner=f'{self.user}:', target=self.workdir)}{_MAKE_FOLDER}"
                self._as_root(f"WORKDIR {path}", f'{script}make_folder "$target"')
            case "ENV", pairs if len(pairs) % 2 == 0:
                for name, value in zip(pairs[::2], pairs[1::2], strict=True):
                    validation.env({name: value})
                    self._exports += f"export {name}={_with_variables(value)}\n"
                    self._variables[name] = self._expand(value)
                    # Every later step repeats them.
                    validation.argument("ENV", self._exports, validation.MAX_ENV_BYTES)
            case "COPY", [source, target, *options] if len(options) <= 2:
                owner, mode = [*options, "", ""][:2]
                owner = owner or self.user
                values = _assignments(
                    archive=self.archive_for(instruction.files_hash),
                    source=source,
                    target=self._path(target),
                    owner=owner if ":" in owner else f"{owner}:{owner}",
                    mode=mode,
                )
                self._as_root(f"COPY {source} {target}", values + _MAKE_FOLDER + _COPY)
            case "RUN" | "USER" | "WORKDIR" | "ENV" | "COPY", _:
                raise Invalid("steps", f"{instruction.type} has the wrong number of arguments.")
            case _:
                raise unsupported(f"the build instruction {instruction.type[:100]}")

    def finish(self, start: str | None, ready: str | None) -> None:
        if start:
            self._run(f"START {start}", start, background=True)
        if ready:
            check = ready
            if port := _PORT_CHECK.fullmatch(ready):
                check = rf"grep -qsE '^ *\S+ \S+:{int(port[1]):04X} \S+ (0A|07) ' /proc/net/{{tcp,udp}}{{,6}}"
            waiting = f"until bash -c {shlex.quote(check)}; do sleep 0.2; done"
            self._run(f"READY {ready}", waiting, timeout_seconds=READY_SECONDS)
        if not self.steps:
            self._run("RUN true", "true")

    def _expand(self, text: str) -> str:
        # Doubling could otherwise fill the memory within a few dozen instructions.
        if (
            text.count("$") * max(map(len, self._variables.values()), default=0)
            > validation.MAX_COMMAND_BYTES
        ):
            raise Invalid("steps", "The variables expand to too much text.")
        return validation.argument("steps", Template(text).safe_substitute(self._variables))

    def _path(self, path: str) -> str:
        return posixpath.join(self.workdir or HOMES[self.user], self._expand(path))

    def _run(self, title: str, command: str, **fields: Any) -> None:
        user = fields.setdefault("user", self.user)
        self._step(title, self._exports + command, cwd=self.workdir or HOMES[user], **fields)

    def _as_root(self, title: str, script: str) -> None:
        self._step(title, script, cwd="/", user="root")

    def _step(self, title: str, command: str, **fields: Any) -> None:
        name = "".join(each if each.isprintable() else " " for each in title[: validation.MAX_NAME_LENGTH])
        self.steps.append({"name": name, "command": command, **fields})
