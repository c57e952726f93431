"""What the default image holds, and how it is built from the host's package sources."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from runtimes.base.packages import FOR_IMAGES, install, missing_packages
from runtimes.base.tools import Progress, run_tool
from runtimes.guest.image import GIT_CONFIG_FILE, HOSTS
from runtimes.images import additions
from runtimes.images.apt_sources import Distribution, Source, errors_without_tokens, for_guests, host_sources
from runtimes.images.private_apt import connection_settings, write_sources
from runtimes.images.recipes import Recipe

# Raise this with every change to the image's content: each store then builds it afresh.
RECIPE = 3

PACKAGES = (
    *("bash", "ca-certificates", "curl", "file", "git", "jq", "less", "patch", "procps", "ripgrep", "rsync"),
    *("tmux", "tree", "vim", "wget"),
    *("bzip2", "unzip", "xz-utils", "zip", "zstd"),
    *("python-is-python3", "python3-pip", "python3-venv"),
    # The last two are for `stockade ssh`.
    *("openssh-client", "openssh-server", "libnss-wrapper"),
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
    # First in the file, so that every other setting overrides the owner's identity.
    "etc/gitconfig": f"[include]\n\tpath = {GIT_CONFIG_FILE}\n",
    # For the wrapper of apt.
    "etc/apt/apt.conf.d/50stockade": """\
APT::Update::Post-Invoke-Success {"touch /var/lib/apt/updated || :";};
""",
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
APT_WRAPPER = Path(__file__).with_name("files") / "apt"

WITH_PARENT = ("setpriv", "--pdeathsig=KILL")
# A new namespace copies every mount, and would keep a session's volume attached after its sandbox stops.
_WITHOUT_VOLUMES = """
findmnt --list --noheadings --output TARGET | grep -E '/node/([a-z]+/[0-9a-f]{32}/|pool$)' |
    while read -r path; do umount --lazy --no-canonicalize "$path" 2>/dev/null; done
exec "$@"
"""
# The build's mounts and processes live in namespaces that end with it, even if the node is killed.
IN_NAMESPACES = (
    *(*WITH_PARENT, "unshare", "--mount-proc", "--pid", "--fork", "--kill-child"),
    *("--propagation=private", "sh", "-c", _WITHOUT_VOLUMES, "sh"),
)
STEPS = {
    "I: downloading packages": "downloading the base system",
    "I: installing essential": "installing the base system",
    "I: installing remaining": "installing Python, git, vim and the other tools",
    "I: running special hook: tar-in": "installing Node.js and Python packages",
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
    # Every session would share them.
    "etc/ssh/ssh_host_*",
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


def build(rootfs: Path, scratch: Path, progress: Progress, recipe: Recipe) -> None:
    sources, distribution = host_sources(), Distribution.of_host()
    progress(f"Building an image from {sources[0].suite}; this takes a minute or more")
    options = additions.fetch(recipe, scratch, progress)
    options.append("--include=" + ",".join(packages(distribution, recipe.packages)))
    install(missing_packages(FOR_IMAGES), progress)
    with errors_without_tokens(sources):
        _install_packages(rootfs, scratch, sources, options, progress)
    _add_user(rootfs)
    # The guest cannot cache bytecode in the image, so every start would compile the agent's imports again.
    # Without -S, a .pth file from a wheel would run as root.
    for python in pythons(distribution):
        _run_inside(
            rootfs, f"/usr/bin/{python}", "-IS", "-c", COMPILE_STANDARD_LIBRARY, purpose="compile Python"
        )
    remove_host_traces(rootfs)
    write_files(rootfs, for_guests(sources, distribution))


def files(guest_sources: Sequence[Source]) -> Iterator[tuple[str, str, int]]:
    """The path, content and mode of each file that the build adds."""
    sources = "".join(source.line() + "\n" for source in guest_sources)
    # By the copy, the wrapper can tell that the session has not edited them.
    texts = FILES | dict.fromkeys(("etc/apt/sources.list", "var/lib/apt/sources.stockade"), sources)
    yield from ((path, text, 0o644) for path, text in texts.items())
    yield from ((f"usr/local/bin/{name}", APT_WRAPPER.read_text(), 0o755) for name in ("apt", "apt-get"))


def progress_reporter(progress: Progress) -> Progress:
    def report(line: str) -> None:
        for start, step in STEPS.items():
            if line.startswith(start):
                progress(f"  {step}")

    return report


def _install_packages(
    rootfs: Path, scratch: Path, sources: Sequence[Source], options: list[str], progress: Progress
) -> None:
    # These go by file, since any user can read a password on a command line.
    write_sources(scratch / "host.list", sources)
    (scratch / "apt.conf").write_text(connection_settings())
    options = ["--mode=root", "--variant=minbase", "--format=directory", *options]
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


def remove_host_traces(rootfs: Path) -> None:
    """Remove what the build copied or logged: mirror and proxy passwords, host paths, device nodes."""
    for pattern in TRACES:
        for path in list(rootfs.glob(pattern)):
            if path.is_symlink() or not path.is_dir():
                path.unlink()


def write_files(rootfs: Path, guest_sources: Sequence[Source]) -> None:
    for name, content, mode in files(guest_sources):
        path = rootfs / name
        # Writing through an absolute link, as resolv.conf often is, would change the host's own file.
        path.unlink(missing_ok=True)
        path.write_text(content)
        path.chmod(mode)
