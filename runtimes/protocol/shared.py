"""Calls about what all of an installation's nodes share: the gateway's CA, images and their names."""

from uuid import UUID

from msgspec import Struct

from runtimes.protocol.bucket import StateRef, Stored
from runtimes.protocol.messages import Request

# The keys of an origin whose values are entries that the nodes share.
ORIGIN_KEYS = ("image", "agent", "image_disk", "agent_disk")


class GetAuthority(Request[str]):
    """The key and the certificate of the gateway's CA, in PEM."""


class SetAuthority(Request[list[UUID]]):
    """Replies with the sessions whose memory may hold the CA that this has replaced."""

    pem: str


class Holdings(Struct):
    # The fingerprint of the gateway's CA.
    authority: str
    missing: list[str]


class GetHoldings(Request[Holdings]):
    """Which of these entries the store lacks. Those that it has are not collected for a while."""

    digests: list[str]


class StoreEntry(Request[Stored]):
    """It is given up if the caller hangs up."""

    digest: str
    target: StateRef


class FetchEntry(Request[None]):
    """It goes on if the caller hangs up, and a repeated request waits for the same outcome."""

    digest: str
    source: StateRef


class KeepImports(Request[None]):
    """Forget any other import of a tenant's that ended over a day ago, so that its files can be collected."""

    images: list[UUID]


class NamedImage(Struct, frozen=True):
    name: str
    # Empty for a name that was removed.
    digest: str
    size_bytes: int
    source: str
    # The `default_image.RECIPE` of the release that made it.
    recipe: int
    # When a command last changed the name. Zero for a default image that a node built as it started.
    chosen_at: float


class Proposals(Struct):
    authority: str
    names: list[NamedImage]


class ShareNames(Request[Proposals]):
    """Gives the node the installation's names. It replies with those of its own that supersede them."""

    names: list[NamedImage]


class OfferDefault(Request[None]):
    """For a node that answers all else with `image_wanted`. Empty if the installation has none."""

    named: NamedImage | None = None
    source: StateRef | None = None
