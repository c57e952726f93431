"""The storm's checkpoints, rollbacks, forks and templates, and what must be true of them after a fault."""

from dataclasses import dataclass

# A stamp is in memory and on disk alike, so memory restored over other files would show.
STAMP = "printf {} | tee /dev/shm/stamp > /workspace/stamp && sync /workspace/stamp /workspace"


@dataclass
class Rollback:
    session: str
    acknowledged: bool


class Copies:
    def __init__(self, storm):
        self.storm = storm
        # What was acknowledged since the last check: how to start a session from it, and the files it has.
        self.saved = []
        self.rolled = None

    def prepare(self, session):
        """A checkpoint, and writes that came after it."""
        storm = self.storm
        storm.run(session, STAMP.format("earlier"))
        self.earlier = storm.insist("POST", f"/sessions/{session}/checkpoints")["id"]
        self.earlier_files = dict(storm.written[session])
        assert storm.write(session)
        storm.run(session, STAMP.format("later"))

    def checkpoint(self, session):
        if made := self.storm.ask("POST", f"/sessions/{session}/checkpoints"):
            self.saved.append(({"checkpoint": made["id"]}, dict(self.storm.written[session])))

    def template(self, session):
        if self.storm.ask("POST", "/templates", json={"name": "storm", "checkpoint": self.earlier}):
            self.saved.append(({"template": "storm"}, self.earlier_files))

    def fork(self, session):
        for copy in (self.storm.ask("POST", f"/sessions/{session}/forks") or {"items": []})["items"]:
            self.storm.written[copy["id"]] = dict(self.storm.written[session])

    def rollback(self, session):
        reply = self.storm.ask("POST", f"/sessions/{session}/rollback", json={"checkpoint": self.earlier})
        self.rolled = Rollback(session, acknowledged=reply is not None)

    def check(self):
        storm = self.storm
        if self.rolled:
            self._check_rollback(self.rolled)
        for fields, files in self.saved:
            copy = storm.insist("POST", "/sessions", json=fields)["id"]
            assert files.items() <= storm.files_of(copy).items()
            storm.insist("DELETE", f"/sessions/{copy}")
        self.saved, self.rolled = [], None
        for template in storm.insist("GET", "/templates")["items"]:
            assert storm.owner.delete(f"/templates/{template['name']}").is_success
        for session in storm.written:
            for checkpoint in self._of(session):
                assert storm.owner.delete(f"/checkpoints/{checkpoint['id']}").is_success

    def _of(self, session):
        return self.storm.insist("GET", f"/sessions/{session}/checkpoints")["items"]

    def _check_rollback(self, rolled):
        """It happened wholly or not at all, and what it replaced is in the newest checkpoint."""
        storm, session = self.storm, rolled.session
        on_disk, *in_memory = storm.run(session, "grep -h '' /workspace/stamp /dev/shm/stamp; true").split()
        assert in_memory in ([], [on_disk])
        if on_disk == "later":
            assert not rolled.acknowledged
        else:
            later = storm.written[session].keys() - self.earlier_files.keys()
            assert later.isdisjoint(storm.files_of(session))
            self.saved.append(({"checkpoint": self._of(session)[0]["id"]}, storm.written[session]))
            storm.written[session] = self.earlier_files
        storm.check_files(session)
