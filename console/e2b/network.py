"""E2B's network options, as the hosts that a session is narrowed to."""

from console.e2b.schemas import Schema, unsupported

ALL_ADDRESSES = "0.0.0.0/0"


class Network(Schema):
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    allow_internet_access: bool | None = None

    def egress(self, allow_internet_access: bool | None = None) -> list[str] | None:
        """With E2B, what is allowed is an exception to what is denied."""
        allowed, denied = self.allow_out or [], set(self.deny_out or [])
        if False in (allow_internet_access, self.allow_internet_access):
            denied.add(ALL_ADDRESSES)
        if ALL_ADDRESSES in allowed or not (denied or allowed):
            return None
        if (denied and ALL_ADDRESSES not in denied) or any("/" in host for host in allowed):
            raise unsupported("ranges of addresses, or denying only some hosts")
        return allowed


class NewNetwork(Network):
    allow_public_traffic: bool | None = None
