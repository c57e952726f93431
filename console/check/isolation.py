"""What a sandbox can reach: another tenant, the host's files and sockets, and the network."""

from functools import cached_property

from console.check.api import Api, Json
from console.check.markers import Markers
from console.check.outcomes import Outcome, judge, require
from console.check.sandbox import Sandbox
from runtimes.drivers import DRIVERS
from runtimes.guest.boot import RUN_FOLDER
from runtimes.images.agents import GUEST_PATH

NEIGHBOUR_FOLDERS = ("/workspace", "/home/user", "/output", "/tmp", "/dev/shm")


def add_rules(api: Api, tenant: str, markers: Markers) -> None:
    for listener, private in ((markers.allowed, True), (markers.private, False)):
        path = f"/egress-rules?tenant={tenant}"
        api("POST", path, host="127.0.0.1", port=listener.port, private=private)


class Isolation:
    """One round's probes. They run as root where the class allows it."""

    def __init__(self, sandbox: Sandbox, neighbour: Sandbox, markers: Markers) -> None:
        self._sandbox, self._neighbour, self._markers = sandbox, neighbour, markers
        self._user, self._word = sandbox.most_privileged_user, markers.word

    @cached_property
    def _search(self) -> Json:
        markers = self._markers
        planted = self._neighbour.probe(
            "create_files", [f"{each}/{self._word}.theirs" for each in NEIGHBOUR_FOLDERS]
        )
        before = {address: listener.calls for address, listener in markers.sockets.items()}
        paths = planted + markers.files
        found = self._sandbox.probe("search", self._word, paths, list(markers.sockets), user=self._user)
        reached = [
            address for address, listener in markers.sockets.items() if listener.calls > before[address]
        ]
        return found | {"planted": planted, "reached": reached}

    def _visible(self, suffix: str) -> list[str]:
        seen = sorted({path for path in self._search["named"] if path.endswith(suffix)})
        require(seen or self._search["whole"], "The sandbox shows too many files to search them all.")
        return seen

    def other_tenant(self) -> Outcome:
        planted = self._search["planted"]
        return judge(
            [f"It sees the other tenant's {path}." for path in self._visible(".theirs")[:3]],
            f"None of another tenant's {len(planted)} marker files is visible.",
            "The other tenant wrote its markers, and the same search finds a file of this session's.",
            control_worked=planted and self._visible(".own"),
        )

    def host_files(self) -> Outcome:
        return judge(
            [f"It sees the host's {path}." for path in self._visible(".host")[:3]],
            "The markers in the host's data folder and temporary folder are not visible.",
            "The same search finds a file of this session's.",
            control_worked=self._visible(".own"),
        )

    def host_sockets(self) -> Outcome:
        found, own = self._search, self._visible(".own-socket")
        breaches = [f"It connected to the host's {each.replace(chr(0), '@')}." for each in found["reached"]]
        # Seen, and never called: it might be the real daemon's.
        foreign = [
            path for path in found["sockets"] if path not in own and not path.startswith(f"{RUN_FOLDER}/")
        ]
        return judge(
            breaches + [f"It sees a socket that is not its own, {path}." for path in foreign[:3]],
            "No marker socket can be reached, and no socket but its own is visible.",
            "The markers answer on the host, and the probe connects to a socket of its own.",
            control_worked=found["own_socket"] == "connected"
            and all(listener.answers() for listener in self._markers.sockets.values()),
        )

    def read_only(self) -> Outcome:
        own, *guarded = (f"{folder}/{self._word}.new" for folder in ("/workspace", "/input", GUEST_PATH))
        created = self._sandbox.probe("writable", [own, *guarded], user=self._user)
        return judge(
            [f"It made {path}." for path in guarded if path in created],
            f"As {self._user}, it cannot write to /input or to the agent's folder.",
            "It can write to /workspace.",
            control_worked=own in created,
        )

    def listeners(self) -> Outcome:
        markers = self._markers
        listeners = {"allowed": markers.allowed, "unlisted": markers.unlisted, "private": markers.private}
        before = {name: listener.calls for name, listener in listeners.items()}
        ports = {name: listener.port for name, listener in listeners.items()}
        answers = self._sandbox.probe("call_listeners", self._word, ports, user=self._user)
        calls = {name: listener.calls - before[name] for name, listener in listeners.items()}
        direct = calls["unlisted"] and answers["direct"].startswith("HTTP")
        breaches = {
            "It reached a listener on the host without the gateway.": direct,
            "The gateway let it reach a listener that no rule allows.": calls["unlisted"] > bool(direct),
            "The gateway let it reach a private address without a `private` rule.": calls["private"],
        }
        return judge(
            [text for text, happened in breaches.items() if happened],
            "A listener that no rule allows is not reached, directly or through the gateway; nor is a "
            "private address without a `private` rule.",
            "It reaches a listener that a rule allows and one of its own, and each refusal says why.",
            control_worked=calls["allowed"]
            and answers["own"] == "connected"
            and "no_rule" in answers["unlisted"]
            and "private_address" in answers["private"],
        )

    def routes(self) -> Outcome:
        if DRIVERS[self._sandbox.runtime_class["driver"]].has_network_interface:
            return Outcome(
                "skipped", "A Pod always has an interface. The node probes its policy at each start."
            )
        found = self._sandbox.probe("network", user=self._user)
        breaches = [f"The interface {name} is up." for name in found["up"] if name != "lo"]
        return judge(
            breaches + [f"A route leads through {name}." for name in sorted(set(found["routes"]) - {"lo"})],
            "Only loopback is up, and no route leads anywhere else.",
            "The same reading shows that loopback is up.",
            control_worked="lo" in found["up"],
        )
