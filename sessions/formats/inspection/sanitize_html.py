"""The child of `rendering`: HTML on standard input, and only its tables and text on output.

It is confined since a little hostile markup can make a parser build a tree of gigabytes.
"""

import os
import resource
import sys

import nh3

from runtimes.terminal.confinement import drop_privileges, restrict_system_calls

MAX_MEMORY_BYTES, MAX_CPU_SECONDS = 256 * 1024**2, 3
TAGS = """
table caption thead tbody tfoot tr th td div span p br hr pre code blockquote
b strong i em u s small sub sup h1 h2 h3 h4 h5 h6 ul ol li dl dt dd
"""


def sanitize(html: str) -> str:
    """Nothing that is left can run, load, link, hide or draw."""
    spans = {"colspan", "rowspan"}
    return nh3.clean(
        html,
        tags=set(TAGS.split()),
        clean_content_tags={"script", "style", "svg"},
        attributes={"*": set(), "td": spans, "th": spans},
        attribute_filter=lambda tag, name, value: value if value.isdecimal() and len(value) < 4 else None,
    )


if __name__ == "__main__":
    # Rust seeds its hash tables at their first use, with a call that is about to be refused.
    sanitize('<td colspan="1">')
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
    drop_privileges(MAX_MEMORY_BYTES)
    restrict_system_calls()
    sys.stdout.buffer.write(sanitize(sys.stdin.buffer.read().decode()).encode())
    sys.stdout.flush()
    # Python's own exit makes system calls that are no longer allowed.
    os._exit(0)
