"""What the default image holds, and how it is built from the host's package sources."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from runtimes.base.tools import Progress, run_tool
from runtimes.guest.image import HOSTS
from runtimes.images.apt_sources import Distribution, Source, errors_without_tokens, for_guests, host_sources
from runtimes.images.private_apt import connection_settings, write_sources

# Raise this with every change to the image's content: each store then builds it afresh.
RECIPE = 2

PACKAGES = (
    "bash",
    "ca-certificates",
    "curl",
    "git",
    "less",
    "procps",
    "python-is-python3",
    "python3-pip",
    "python3-venv",
    "tmux",
    "vim",
    "wget",
)
# For the agent, where `python3` is too old for it.
LATER_PYTHONS = {Distribution("ubuntu", "jammy"): "python3.11"}
USER_ID = 1000
USER_FOLDERS = ("workspace", "output", "home/user")
ROOT_FOLDERS = ("input", ".stockade")

FILES = {
    "etc/hostname": "sandbox\n",
    "etc/hosts": HOSTS,
    "etc/resolv.conf": "",
    "etc/machine-id": "",
    "tmp/.keep": "gVisor covers an empty /tmp with a tmpfs, whose files would count as memory.\n",
    "etc/pip.conf": "[global]\nbreak-system-packages = true\ndisable-pip-version-check = true\n",
    "etc/profile.d/stockade.sh": """\
export LANG="${LANG:-C.UTF-8}"
case ":$PATH:" in
    *":$HOME/.local/bin:"*) ;;
    *) PATH="$HOME/.local/bin:$PATH" ;;
esac
""",
    "etc/bash.bashrc": r"""[ -z "${PS1-}" ] && return

export LANG="${LANG:-C.UTF-8}"
shopt -s checkwinsize histappend
HISTCONTROL=ignoreboth
HISTSIZE=10000

if [ "${TERM:-dumb}" = dumb ]; then
    PS1='\u@\h:\w\$ '
else
    PS1='\[\e[1;32m\]\u@\h\[\e[0m\]:\[\e[1;34m\]\w\[\e[0m\]\$ '
    alias ls='ls --color=auto' grep='grep --color=auto' diff='diff --color=auto'
fi
""",
    "etc/vim/vimrc.local": "set encoding=utf-8\nset background=dark\nsyntax on\n",
    "etc/tmux.conf": """\
# A clock in the status line would redraw for ever, and output keeps a session awake.
set -g status-right ""
set -g status-interval 0
set -g default-terminal tmux-256color
set -s escape-time 10
""",
}

# A new namespace copies every mount, and would keep a session's volume attached after its sandbox stops.
_WITHOUT_VOLUMES = """
findmnt --list --noheadings --output TARGET | grep -E '/node/([a-z]+/[0-9a-f]{32}/|pool$)' |
    while read -r path; do umount --lazy --no-canonicalize "$path" 2>/dev/null; done
exec "$@"
"""
# The build's mounts and processes live in namespaces that end with it, even if the node is killed.
IN_NAMESPACES = (
    *("setpriv", "--pdeathsig=KILL", "unshare", "--mount-proc", "--pid", "--fork", "--kill-child"),
    *("--propagation=private", "sh", "-c", _WITHOUT_VOLUMES, "sh"),
)
STEPS = {
    "I: downloading packages": "downloading the base system",
    "I: installing essential": "installing the base system",
    "I: installing remaining": "installing Python, git, vim and the other tools",
    "I: cleaning package lists": "tidying up",
}
COMPILE_STANDARD_LIBRARY = (
    "import compileall, sysconfig; compileall.compile_dir(sysconfig.get_path('stdlib'), quiet=2)"
)
TRACES = (
    "etc/apt/apt.conf.d/*mmdebstrap",
    "etc/apt/auth.conf",
    "etc/apt/auth.conf.d/*",
    "etc/apt/sources.list",
    "etc/apt/sources.list.d/*",
    "var/lib/apt/lists/*",
    "var/log/*",
    "var/log/**/*",
    "dev/*",
)


def pythons(distribution: Distribution) -> list[str]:
    """Each is the name of a package, and of its program."""
    return ["python3", *filter(None, [LATER_PYTHONS.get(distribution)])]


def packages(distribution: Distribution, extra: Sequence[str]) -> list[str]:
    return [*PACKAGES, *pythons(distribution), *extra]


def build(rootfs: Path, scratch: Path, progress: Progress, *extra: str) -> None:
    sources, distribution = host_sources(), Distribution.of_host()
    progress(f"Building an image from {sources[0].suite}; this takes a minute or more")
    with errors_without_tokens(sources):
        _install_packages(rootfs, scratch, sources, packages(distribution, extra), progress)
    _add_user(rootfs)
    # The guest cannot cache bytecode in the image, so every start would compile the agent's imports again.
    for python in pythons(distribution):
        _run_inside(
            rootfs, f"/usr/bin/{python}", "-I", "-c", COMPILE_STANDARD_LIBRARY, purpose="compile Python"
        )
    remove_host_traces(rootfs, for_guests(sources, distribution))
    write_files(rootfs)


def progress_reporter(progress: Progress) -> Progress:
    def report(line: str) -> None:
        for start, step in STEPS.items():
            if line.startswith(start):
                progress(f"  {step}")

    return report


def _install_packages(
    rootfs: Path, scratch: Path, sources: Sequence[Source], names: list[str], progress: Progress
) -> None:
    # These go by file, since any user can read a password on a command line.
    write_sources(scratch / "host.list", sources)
    (scratch / "apt.conf").write_text(connection_settings())
    options = ["--mode=root", "--variant=minbase", "--format=directory", "--include=" + ",".join(names)]
    options.append(f"--aptopt={scratch / 'apt.conf'}")
    run_tool(
        [*IN_NAMESPACES, "mmdebstrap", *options, sources[0].suite, rootfs, scratch / "host.list"],
        purpose="build the image; check that `apt-get update` works and that 1 GB of disk is free",
        on_line=progress_reporter(progress),
    )
    rootfs.chmod(0o755)


def _add_user(rootfs: Path) -> None:
    number = str(USER_ID)
    _run_inside(rootfs, "/usr/sbin/groupadd", "--gid", number, "user", purpose="add the image's group")
    account = ["--uid", number, "--gid", number, "--no-create-home", "--home-dir", "/home/user"]
    _run_inside(
        rootfs, "/usr/sbin/useradd", *account, "--shell", "/bin/bash", "user", purpose="add the image's user"
    )
    for name in USER_FOLDERS + ROOT_FOLDERS:
        (rootfs / name).mkdir()
        (rootfs / name).chmod(0o755)
    for name in USER_FOLDERS:
        shutil.chown(rootfs / name, USER_ID, USER_ID)


def _run_inside(rootfs: Path, *argv: str, purpose: str) -> None:
    run_tool(["chroot", rootfs, *argv], purpose=purpose)


def remove_host_traces(rootfs: Path, guest_sources: Sequence[Source]) -> None:
    """Remove what the build copied or logged: mirror and proxy passwords, host paths, device nodes."""
    for pattern in TRACES:
        for path in list(rootfs.glob(pattern)):
            if path.is_symlink() or not path.is_dir():
                path.unlink()
    write_sources(rootfs / "etc/apt/sources.list", guest_sources)
    (rootfs / "etc/apt/sources.list").chmod(0o644)


def write_files(rootfs: Path) -> None:
    for name, content in FILES.items():
        path = rootfs / name
        # Writing through an absolute link, as resolv.conf often is, would change the host's own file.
        path.unlink(missing_ok=True)
        path.write_text(content)
        path.chmod(0o644)
