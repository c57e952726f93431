"""The call that says what sessions can be made from here."""

from runtimes.base.errors import RuntimeFailure
from runtimes.node.calls import image_builds
from runtimes.node.calls.dispatch import Context, handles
from runtimes.protocol.node import Catalog, GetCatalog, ImageInfo
from runtimes.protocol.specs import Capabilities, Options


@handles(GetCatalog)
async def get_catalog(context: Context, request: GetCatalog) -> Catalog:
    images = context.node.images.all()
    return Catalog(
        classes={name: await _capabilities(context, *chosen) for name, chosen in request.classes.items()},
        builds={name: runtime.builds() for name, runtime in context.node.runtimes.items()},
        images=[ImageInfo(image.name, image.digest, image.size_bytes) for image in images],
        unbuilt=image_builds.unbuilt(images),
    )


async def _capabilities(context: Context, driver: str, options: Options) -> Capabilities | str:
    if driver not in context.node.runtimes:
        return f"The node does not run its driver. Start Stockade with `--runtime {driver}`."
    try:
        return await context.node.runtimes[driver].capabilities(options)
    except RuntimeFailure as failure:
        return str(failure)
