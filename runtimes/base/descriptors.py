"""The limit on open files, which is often only 1,024 at first."""

import resource

CONSOLE_DESCRIPTORS = 65_536
NODE_DESCRIPTORS = 524_288


def set_descriptor_limit(wanted: int) -> None:
    """It may also lower it: a container can allow a billion, and some programs close each in turn."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), hard))


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
