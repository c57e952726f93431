"""Files that git, a package manager, an editor or a CI service runs without being asked to."""

import json
import re
import tomllib
from collections.abc import Iterator
from typing import Any

# The parsers' time and memory grow faster than their input on deeply dotted keys.
MAX_MANIFEST_CHARACTERS = 128 * 1024
MAX_DOTS_IN_A_LINE = 100

_GIT_HOOK = re.compile(r"(?:\.git/(?:modules/.{1,200}/)?hooks|/\.githooks|/\.husky)/")
_GIT_CONFIG = re.compile(
    r"(?:\.git/(?:modules/.{1,200}/)?config(?:\.worktree)?|/git/config|gitconfig|/\.gitmodules)\Z"
)
_GIT_SECTION = re.compile(r"\[(?:core|alias|include|includeif|filter|remote|credential)[\] .]", re.I)
_HOOK_NAME = re.compile(
    r"/hooks/(?:(?:pre|post)-(?:commit|push|merge|checkout|rebase|receive|update|rewrite|applypatch)"
    r"|(?:prepare-)?commit-msg|update|reference-transaction)\Z"
)
_HOOK_MANAGERS = {".pre-commit-config.yaml", "lefthook.yml", ".lefthook.yml"}
_GIT_PROGRAM = re.compile(
    r"(?:^|\])[ \t]*+(?:(fsmonitor|hookspath|sshcommand|gitproxy|askpass|editor|pager|external|textconv"
    r"|cmd|driver|clean|smudge|process|helper|program|uploadpack|receivepack|packobjectshook|templatedir"
    r"|command|difffilter|alternaterefscommand|defaultkeycommand|browser)"
    r"[ \t]*+=(?![ \t]*+(?:true|false)?[ \t]*+$)"
    r"|([\w-]++)[ \t]*+=[ \t\"\\\n]*+(?:!|ext::))|\[(include|includeif|pager)[\] ]",
    re.I | re.M,
)
_LIFECYCLE = re.compile(
    r"(?:pre|post)?(?:install|uninstall|prepare|pack|publish|version)|prepublishOnly|dependencies"
    r"|(?:pre|post)-[a-z-]{1,40}"
)
_BY_NAME = {
    "setup.py": "pip runs setup.py when it builds or installs this project.",
    "hatch_build.py": "Hatch runs this build hook when it builds or installs this project.",
    "pdm_build.py": "PDM runs this build hook when it builds or installs this project.",
    "build.rs": "Cargo runs this script when it builds this crate.",
    "binding.gyp": "npm runs node-gyp on this file when it installs this package.",
    "extconf.rb": "RubyGems runs this script when it installs this gem.",
    ".pnpmfile.cjs": "pnpm runs this file during every install.",
    ".envrc": "direnv runs this file in a shell that enters the folder.",
    **dict.fromkeys(["sitecustomize.py", "usercustomize.py"], "Python runs this file whenever it starts."),
    **dict.fromkeys(
        [
            ".gitlab-ci.yml",
            ".travis.yml",
            ".drone.yml",
            "jenkinsfile",
            "azure-pipelines.yml",
            "bitbucket-pipelines.yml",
        ],
        "A CI service runs this workflow once it is pushed.",
    ),
}
_WORKFLOW = re.compile(r"/\.(?:(?:github|gitea|forgejo)/(?:workflows|actions)|circleci|buildkite)/")
_BUILD_HOOKS = [
    "build-system.backend-path",
    "tool.hatch.build.hooks",
    "tool.hatch.build.targets.*.hooks",
    "tool.hatch.metadata.hooks",
    "tool.setuptools.cmdclass",
    "tool.poetry.build",
    "tool.pdm.build.custom-hook",
    "tool.pdm.scripts.pre_install",
    "tool.pdm.scripts.post_install",
]


def git_hooks(path: str, text: str) -> Iterator[str]:
    path = "/" + path.lower()
    name = path.rpartition("/")[2]
    if (_GIT_HOOK.search(path) or _HOOK_NAME.search(path)) and not name.endswith(".sample"):
        yield "Git runs this hook during commands such as commit and checkout."
    elif name in _HOOK_MANAGERS:
        yield "This file sets up git hooks, which run during commands such as commit."
    elif name == ".git" and text.startswith("gitdir:"):
        yield "This file makes git take its hooks and settings from another folder."
    elif _GIT_CONFIG.search(path) or (name == "config" and _GIT_SECTION.search(text)):
        settings = {found[found.lastindex or 0][:30] for found in _GIT_PROGRAM.finditer(text)}
        if settings:
            yield f"These git settings can run programs: {', '.join(sorted(settings)[:20])}."


def package_scripts(path: str, text: str) -> Iterator[str]:
    path = "/" + path.lower()
    name = path.rpartition("/")[2]
    if name in _BY_NAME:
        yield _BY_NAME[name]
    elif name.endswith(".pth") and text:
        yield "In site-packages, Python runs a .pth file's import lines whenever it starts."
    elif name.endswith((".yml", ".yaml")) and _WORKFLOW.search(path):
        yield "A CI service runs this workflow once it is pushed."
    elif path.endswith("/.vscode/tasks.json") and "folderOpen" in text:
        yield "VS Code runs a task in this file when the folder is opened."
    elif name == "setup.cfg" and "cmdclass" in text:
        yield "Building this project runs the commands that cmdclass names."
    elif name in ("package.json", "composer.json", "pyproject.toml") and text:
        yield from _manifest(name, text)


def _manifest(name: str, text: str) -> Iterator[str]:
    manifest = _parse_manifest(name, text)
    if manifest is None:
        yield "This manifest is malformed or too large to check, and may run code during an install."
    elif name == "pyproject.toml":
        if hooks := [key for key in _BUILD_HOOKS if _has_key(manifest, key.split("."))]:
            yield f"Building or installing this project runs code that it chooses: {', '.join(hooks)}."
    elif isinstance(manifest.get("scripts"), dict) and (
        scripts := [script for script in manifest["scripts"] if _LIFECYCLE.fullmatch(script)]
    ):
        yield f"The package manager runs these scripts by itself: {', '.join(scripts)}."


def _parse_manifest(name: str, text: str) -> dict[str, Any] | None:
    if len(text) > MAX_MANIFEST_CHARACTERS:
        return None
    try:
        if name.endswith(".json"):
            manifest = json.loads(text)
        elif any(line.count(".") > MAX_DOTS_IN_A_LINE for line in text.split("\n")):
            return None
        else:
            manifest = tomllib.loads(text)
    except (ValueError, RecursionError):
        return None
    return manifest if isinstance(manifest, dict) else None


def _has_key(table: object, keys: list[str]) -> bool:
    if not keys:
        return True
    if not isinstance(table, dict):
        return False
    return any(_has_key(value, keys[1:]) for key, value in table.items() if keys[0] in (key, "*"))
