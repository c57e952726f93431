"""Set-up and `stockade doctor` checks for the Docker driver."""

from runtimes import drivers
from runtimes.base.errors import RuntimeFailure
from runtimes.base.findings import Finding
from runtimes.base.layout import Layout
from runtimes.base.tools import Progress, SetupError
from runtimes.drivers.contract import Runtime
from runtimes.drivers.docker import engine_info
from runtimes.drivers.docker.address import Address
from runtimes.drivers.docker.driver import DockerRuntime
from runtimes.drivers.docker.engine import Engine
from runtimes.images.image_store import DEFAULT_NAME, ImageStore
from runtimes.protocol.specs import LIMIT_NAMES

HOW_TO_REACH = "Start Docker and let this user use it, or set STOCKADE_DOCKER_HOST to another engine."


def prepare(layout: Layout, progress: Progress) -> Runtime:
    try:
        engine = Engine(Address.from_environment())
    except RuntimeFailure as failure:
        raise SetupError(str(failure)) from failure
    runtime = DockerRuntime(layout, engine)
    try:
        with engine.translating_errors():
            engine_info.require_confinement(engine.describe())
            image = ImageStore(layout.images).named(DEFAULT_NAME)
            if image and not runtime.image_cache.has_image(image):
                progress("Copying the default image into Docker; this happens once")
                runtime.image_cache.image(image)
    except RuntimeFailure as failure:
        if drivers.enabled() == [runtime.name]:
            raise SetupError(f"{failure} {HOW_TO_REACH}") from failure
        progress(f"Docker's runtime classes are unavailable for now. {failure}")
    return runtime


def examine(layout: Layout) -> list[Finding]:
    try:
        engine = Engine(address := Address.from_environment())
        with engine.translating_errors():
            info = engine.describe()
        can = engine_info.capabilities(info, "runc")
    except RuntimeFailure as failure:
        return [Finding("Docker", "fail", str(failure), HOW_TO_REACH)]
    offered = drivers.DRIVERS["docker"].options["oci_runtime"].choices
    runtimes = [
        f"{name} (keeps {'memory' if engine_info.capabilities(info, name).keeps_memory else 'files'})"
        for name in offered
        if name in info["Runtimes"]
    ]
    unenforced = ", ".join(sorted(LIMIT_NAMES - can.enforces))
    findings = [
        Finding("Docker", "ok", f"{info['ServerVersion']} at {address.url}, with {', '.join(runtimes)}"),
        Finding(
            "Docker limits",
            "warn",
            f"Not enforced: {unenforced}. A session can fill the engine's disk.",
            "Give the engine's data-root a filesystem of its own.",
        ),
    ]
    if not (address.socket_path or address.certificates):
        detail = "It is reached without TLS, so whoever can reach its port controls every session."
        findings.append(Finding("Docker", "warn", detail, "Use TLS, and set STOCKADE_DOCKER_CERT_PATH."))
    return findings
