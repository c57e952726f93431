"""What happens on the node unasked, and the call that reads its journal. Names and tags are stored keys."""

from typing import Literal
from uuid import UUID

from msgspec import Struct

from runtimes.protocol.messages import Message, Request
from runtimes.protocol.records import Holder, Notice

CommandState = Literal["running", "cancelling", "exited", "timed_out", "cancelled", "unconfirmed", "lost"]
TerminalState = Literal["running", "exited", "closed", "lost"]


class CommandOutcome(Message, tag="command_finished"):
    """Replies carry it too, as far as it is known."""

    command: UUID
    state: CommandState
    exit_code: int | None = None
    reason: str = ""
    duration_ms: int | None = None
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    denied_hosts: list[str] = []
    notices: list[Notice] = []


class TerminalOutcome(Message, tag="terminal_finished"):
    terminal: UUID
    state: TerminalState
    exit_code: int | None = None
    reason: str = ""


class RefusedRequest(Struct, frozen=True):
    """What `not_permitted` refused. `rule` is the closest one's id, unless a `credential` refused it."""

    method: str
    path: str
    explanation: str
    rule: UUID | None = None
    credential: str = ""
    ambiguous: bool = False


class EgressDenied(Struct, tag_field="kind", tag="egress_denied", frozen=True):
    host: str
    port: int
    reason: str
    count: int = 1
    request: RefusedRequest | None = None


class AllowanceUsed(Message, tag="egress_allowance_used"):
    allowance: UUID


class CredentialUsed(Struct, tag_field="kind", tag="credential_used", frozen=True):
    credential: str
    credential_id: str
    host: str
    # Left out when uses are batched.
    method: str | None = None
    path: str | None = None
    count: int = 1


class HoldersEnded(Message, tag="holders_ended"):
    holders: list[Holder]


class ProcessKilled(Message, tag="process_killed"):
    process: str


class AgentError(Message, tag="agent_error"):
    error: str


class OutputBlocked(Message, tag="output_blocked"):
    terminal: str
    sequence: str


Event = (
    CommandOutcome
    | TerminalOutcome
    | EgressDenied
    | AllowanceUsed
    | CredentialUsed
    | HoldersEnded
    | ProcessKilled
    | AgentError
    | OutputBlocked
)


class JournalEntry(Struct):
    session: UUID
    generation: int
    at: float
    event: Event


class JournalPage(Struct):
    journal_id: str
    # What to ask with next. None if there is nothing more.
    cursor: int | None
    entries: list[JournalEntry]


class ReadJournal(Request[JournalPage]):
    """The entries after a cursor. Those up to it have been committed by the reader, and are dropped."""

    journal_id: str
    cursor: int
