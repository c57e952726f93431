"""Set-up and `stockade doctor` checks for the Kubernetes driver."""

import asyncio
import importlib.util

from runtimes.base import packages
from runtimes.base.errors import RuntimeFailure
from runtimes.base.findings import Finding
from runtimes.base.layout import Layout
from runtimes.base.node_settings import NodeSettings
from runtimes.base.tools import INSTALL_SCALE, Progress, SetupError
from runtimes.drivers.contract import Runtime
from runtimes.drivers.kubernetes.settings import Settings
from runtimes.images.image_store import DEFAULT_NAME, ImageStore
from runtimes.protocol.specs import LIMIT_NAMES


def _settings() -> Settings:
    if importlib.util.find_spec("lightkube") is None:
        raise SetupError(f"The kubernetes driver needs lightkube, which is not installed. {INSTALL_SCALE}")
    return Settings.from_environment()


def prepare(layout: Layout, progress: Progress) -> Runtime:
    settings = _settings()
    from runtimes.drivers.kubernetes.driver import KubernetesRuntime

    packages.install(packages.missing_packages(packages.FOR_IMPORTS), progress)
    runtime = KubernetesRuntime(layout, settings, NodeSettings.from_environment().agent_seconds)
    try:
        progress(f"Making sure that {settings.repository} has the default image")
        runtime.repository.reference(ImageStore(layout.images).named(DEFAULT_NAME))
    except RuntimeFailure as failure:
        # Sessions that run must be adopted even while the registry is away.
        progress(f"No Kubernetes session can start for now. {failure}")
    return runtime


def examine(layout: Layout) -> list[Finding]:
    try:
        return asyncio.run(_examine(_settings()))
    except (SetupError, RuntimeFailure) as failure:
        return [Finding("Kubernetes", "fail", str(failure), "See docs/kubernetes-driver.md.")]


async def _examine(settings: Settings) -> list[Finding]:
    from runtimes.drivers.kubernetes import preflight
    from runtimes.drivers.kubernetes.api import Api

    api = Api(settings.namespace)
    can = await preflight.capabilities_of(api, settings.runtime_class)
    await preflight.check_policies(api)
    return [
        Finding("Kubernetes", "ok", f"{api.server}, in {settings.namespace}: {can.boundary}"),
        Finding("Kubernetes network", "pending", "The policy is there. The node tests it with a canary Pod."),
        Finding(
            "Kubernetes limits",
            "warn",
            f"Not enforced by Stockade: {', '.join(sorted(LIMIT_NAMES - can.enforces))}.",
            "Set podPidsLimit on the kubelets, and use a storage class of block devices.",
        ),
    ]
