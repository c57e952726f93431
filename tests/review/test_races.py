"""Publications that meet a wake or a suspension."""

import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.stack import ROOT

# Each request has read its session just before another request changes it.
PUBLISH_WHILE_CHANGING = """
import sys, django
django.setup()
from sessions.core.actors import SYSTEM
from sessions.lifecycle.operations import resume_session, suspend_session
from sessions.models import Session
from sessions.review.publications import publish
for change in (suspend_session, resume_session) * 2:
    ours, theirs = (Session.objects.get(pk=sys.argv[1]) for _ in range(2))
    change(theirs, actor=SYSTEM)
    publication = publish(ours, actor=SYSTEM)
    print(publication.state, publication.reason)
"""


def test_a_publication_takes_the_files_of_whichever_generation_it_finds(stack, session):
    session.sh("echo one > /output/a")
    command = [sys.executable, "-c", PUBLISH_WHILE_CHANGING, session.id]
    env = stack.env | {"DJANGO_SETTINGS_MODULE": "console.settings"}
    assert subprocess.check_output(command, cwd=ROOT, env=env, text=True).split() == ["done"] * 4
    newest_first = session.ok("GET", "/publications")["items"]
    assert [publication["generation"] for publication in newest_first] == [3, 2, 2, 1]


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_publications_succeed_amid_wakes_and_suspensions(session):
    delays = random.Random(1)

    def post(seconds, path):
        time.sleep(max(0, seconds))
        return session.ok("POST", path)

    with ThreadPoolExecutor(1) as thread:
        for number in range(35):
            session.sh(f"echo {number} > /output/{number}")
            for change in ("/suspend", "/resume"):
                lead = delays.uniform(-0.02, 0.05)
                changing = thread.submit(post, -lead, change)
                published = post(lead, "/publications")
                changing.result()
                assert (published["state"], published["reason"]) == ("done", None)
                assert len(published["artifacts"]) + published["skipped_count"] == number + 1
