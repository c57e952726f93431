"""Calls that say what sessions can be made from here."""

from dataclasses import asdict

from runtimes.base.errors import RuntimeFailure
from runtimes.node.calls.dispatch import Context, call
from runtimes.protocol.specs import Options
from runtimes.protocol.wire import Fields


@call
async def health(context: Context) -> Fields:
    return {"drivers": list(context.node.runtimes)}


@call
async def catalog(context: Context, *, classes: dict[str, tuple[str, Options]]) -> Fields:
    """`classes` gives each runtime class's driver and options."""
    node = context.node
    return {
        "classes": {name: await _capabilities(context, *chosen) for name, chosen in classes.items()},
        "builds": [
            build | {"driver": name} for name, runtime in node.runtimes.items() for build in runtime.builds()
        ],
        "images": [
            {"name": image.name, "digest": image.digest, "size_bytes": image.size_bytes}
            for image in node.images.all()
        ],
    }


async def _capabilities(context: Context, driver: str, options: Options) -> Fields:
    if driver not in context.node.runtimes:
        return {"unavailable": f"The node does not run its driver. Start Stockade with `--runtime {driver}`."}
    try:
        found = await context.node.runtimes[driver].capabilities(options)
    except RuntimeFailure as failure:
        return {"unavailable": str(failure)}
    return asdict(found) | {"enforces": sorted(found.enforces)}
