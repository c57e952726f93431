# The set-up that start, test and lock share. Source it from bash.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
VENV=$ROOT/.venv

step() { printf '==> %s\n' "$*" >&2; }

fail() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" -eq 0 ]; then
        "$@"
    else
        command -v sudo >/dev/null || fail "This step needs root, and there is no sudo. As root, run: $*"
        sudo "$@"
    fi
}

apt_install() {
    command -v apt-get >/dev/null || fail "Install these with your package manager, and run this again: $*"
    step "Installing system packages, which needs root: $*"
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600)
    # One broken third-party repository fails the update, yet the distribution's lists are fresh.
    as_root "${apt[@]}" update >&2 || true
    as_root "${apt[@]}" install --yes --no-install-recommends "$@" >/dev/null
}

is_new_enough() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }

find_python() {
    local candidate
    for candidate in python3 python3.{14,13,12,11} /usr/bin/python3; do
        if is_new_enough "$candidate"; then
            command -v "$candidate"
            return
        fi
    done
    return 1
}

install_python() {
    command -v python3 >/dev/null || apt_install python3 python3-venv
    # Ubuntu 22.04 has 3.10, and offers 3.11 beside it.
    find_python >/dev/null || apt_install python3.11 python3.11-venv ||
        fail "Stockade needs Python 3.11 or later, and this is $(python3 -V 2>&1)." \
            "On Ubuntu 22.04, enable the component universe and the suite jammy-updates." \
            "Elsewhere, install a later Python with its venv module. Then run this again."
}

create_venv() {
    local python
    find_python >/dev/null || install_python
    python=$(find_python)
    if ! "$python" -c 'import sys; sys.exit(sys.version_info.releaselevel != "final")'; then
        step "$("$python" -V) is a pre-release, and may lack security fixes." \
            "Before you serve tenants, install a released Python and remove .venv."
    fi
    if ! "$python" -c 'import ensurepip, venv' 2>/dev/null; then
        apt_install "$("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')"
    fi
    step "Creating .venv with $("$python" -V)"
    "$python" -m venv --clear "$VENV"
}

# stamp_of FILE...: changes when a file does, or when the checkout has moved.
stamp_of() { { echo "$ROOT" && cat "$@"; } | sha256sum; }

has_stamp() { [ -f "$1" ] && [ "$(cat "$1")" = "$2" ]; }

pip_install() { "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2; }

# ensure_venv LOCK [PIP OPTION...]: make .venv hold the packages of requirements/LOCK.txt, and Stockade itself.
ensure_venv() {
    [ "$(uname -s)" = Linux ] || fail "gVisor needs Linux. Run Stockade in a Linux virtual machine."
    local lock=$ROOT/requirements/$1.txt stamp
    stamp=$(stamp_of "$lock" "$ROOT/pyproject.toml")
    (
        # Two scripts started together must not fill one venv at once.
        flock 9
        is_new_enough "$VENV/bin/python" || create_venv
        # A venv that uv made, or one whose creation was interrupted, has no pip.
        [ -e "$VENV/bin/pip" ] || "$VENV/bin/python" -m ensurepip --default-pip >/dev/null || create_venv
        if ! has_stamp "$VENV/$1.stamp" "$stamp" || [ ! -x "$VENV/bin/stockade" ]; then
            step "Installing the Python packages of requirements/$1.txt"
            # The lock is complete. Left to resolve, pip 23 takes the newest release of a requirement with extras.
            pip_install --no-deps --require-hashes --requirement "$lock" "${@:2}"
            # An isolated build would fetch the build backend again, with no hash to check.
            pip_install --no-deps --no-build-isolation --no-index --editable "$ROOT"
            echo "$stamp" >"$VENV/$1.stamp"
        fi
        # Where PYTHONDONTWRITEBYTECODE is set, every process would otherwise compile all of this again.
        "$VENV/bin/python" -m compileall -qq -j 0 "$ROOT"/{benchmarks,console,sessions,runtimes,stockade} || true
    ) 9<"$ROOT/scripts"
}
