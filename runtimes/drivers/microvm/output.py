"""Copies /output from a volume, in a process that can reach nothing else and cannot run for long."""

import json
import resource
import sys
from dataclasses import asdict
from pathlib import Path

from runtimes.base import importer, programs
from runtimes.base.errors import RuntimeFailure
from runtimes.base.sizes import MIB
from runtimes.drivers.microvm import jail
from runtimes.storage import ext4

MEMORY_BYTES = 512 * MIB
BASE_SECONDS, SLOWEST_BYTES_PER_SECOND = 60, 20 * MIB
MAX_LIST_BYTES_PER_FILE = 8 * importer.MAX_PATH_BYTES


async def copy(volume: Path, draft: Path, paths: list[str] | None, budget: importer.Budget) -> None:
    importer.check_paths(paths)
    seconds = BASE_SECONDS + budget.bytes // SLOWEST_BYTES_PER_SECOND
    request = draft / "request.json"
    request.write_text(json.dumps({"paths": paths, "budget": asdict(budget), "seconds": seconds}))
    package = str(Path(__file__).parents[3])
    code = f"import sys; sys.path.append({package!r}); from {__name__} import main; main()"
    try:
        await programs.run([sys.executable, "-ISB", "-c", code, volume, draft], seconds=seconds)
    except RuntimeFailure as failure:
        raise OSError(str(failure).rpartition("\n")[2]) from None
    finally:
        request.unlink()


def main() -> None:
    volume, draft = map(Path, sys.argv[1:])
    request = json.loads((draft / "request.json").read_bytes())
    budget = importer.Budget(**request["budget"])
    try:
        with (
            open(volume, "rb") as disk,
            open(draft / "pack", "wb") as pack,
            open(draft / "files.jsonl", "w") as listing,
            open(draft / "summary.json", "w") as summary,
        ):
            max_listed = (budget.files + 2 * importer.MAX_SKIPPED_LISTED) * MAX_LIST_BYTES_PER_FILE
            jail.enter(str(draft), readable={}, writable={}, devices=[], file_bytes=budget.bytes + max_listed)
            # The limit on CPU ends it even if the node has been killed.
            limits = {resource.RLIMIT_AS: MEMORY_BYTES, resource.RLIMIT_CPU: request["seconds"]}
            for name, limit in (limits | {resource.RLIMIT_NPROC: 0}).items():
                resource.setrlimit(name, (limit, limit))
            with ext4.Filesystem(disk.fileno()).root().below((b"output",)) as top:
                json.dump(importer.copy_tree(top, pack, listing, request["paths"], budget), summary)
    except ext4.Damaged as damage:
        sys.exit(f"The volume is damaged: {damage}.")
    except MemoryError:
        sys.exit(f"Reading the volume took more than {MEMORY_BYTES // MIB} MB of memory.")
    except OSError as error:
        sys.exit(error.strerror)
