"""`sudo` inside a sandbox. It asks the agent to run the program, and waits as the real one would."""

import getopt
import json
import os
import resource
import shlex
import signal
import socket
import sys
from typing import Any

USAGE = "usage: sudo [-u user] [-i | -s] [NAME=value ...] [command ...]"
LONG_OPTIONS = ["user=", "login", "shell", "preserve-env", "set-home", "non-interactive", "stdin", "validate"]
FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def parse(arguments: list[str]) -> dict[str, Any]:
    try:
        pairs, argv = getopt.getopt(arguments, "u:p:isEHnSkKv", LONG_OPTIONS)
    except getopt.GetoptError as error:
        sys.exit(f"sudo: {error}\n{USAGE}")
    options = dict(pairs)
    assignments = {"SUDO_USER": os.environ.get("USER", "user"), "SUDO_UID": str(os.getuid())}
    while argv and "=" in argv[0] and argv[0].partition("=")[0].isidentifier():
        name, _, value = argv.pop(0).partition("=")
        assignments[name] = value
    login = bool(options.keys() & {"-i", "--login"})
    if login or options.keys() & {"-s", "--shell"}:
        argv = ["/bin/bash", *(["-l"] if login else []), *(["-c", shlex.join(argv)] if argv else [])]
    if not argv:
        sys.exit(0 if options.keys() & {"-v", "--validate", "-k", "-K"} else USAGE)
    return {
        "argv": argv,
        "user": options.get("-u") or options.get("--user") or "root",
        "cwd": None if login else os.getcwd(),
        "env": dict(os.environ),
        "assignments": assignments,
        "mark": resource.getrlimit(resource.RLIMIT_RSS)[0],
    }


def main() -> int:
    request = json.dumps(parse(sys.argv[1:])).encode()
    agent = socket.socket(socket.AF_UNIX)
    try:
        agent.connect("/run/stockade/sudo")
    except FileNotFoundError:
        sys.exit("sudo: this session's runtime class does not allow root")
    socket.send_fds(agent, [b" "], [0, 1, 2])
    agent.sendall(request + b"\n")
    for number in FORWARDED:
        signal.signal(number, lambda caught, _: agent.send(b'{"signal": %d}\n' % caught))
    answer = json.loads(agent.makefile().read())
    if "error" in answer:
        sys.exit(f"sudo: {answer['error']}")
    return int(answer["exit_code"])


if __name__ == "__main__":
    sys.exit(main())
