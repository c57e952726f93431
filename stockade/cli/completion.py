"""`stockade completion`."""

from argparse import Namespace

from argcomplete.shell_integration import shellcode


def run(arguments: Namespace) -> None:
    print(shellcode(["stockade"], shell=arguments.shell))
