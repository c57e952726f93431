"""What git, build tools and editors rely on to notice a change. gVisor's exclusive file access breaks each."""

WRITE_THROUGH_MAPPING = """python3 -c "
import mmap
with open('mapped', 'r+b') as file, mmap.mmap(file.fileno(), 0) as memory:
    memory[:3] = b'new'
    memory.flush()"
"""


def test_a_files_time_changes_with_its_content_and_only_then(session):
    session.sh("echo old > mapped; touch -d 2020-01-01 mapped")
    session.sh(WRITE_THROUGH_MAPPING)
    assert session.sh("find mapped -newermt 2021-01-01") == "mapped"

    written = session.sh("echo text > file; stat -c %y file")
    assert session.suspend()["kept"] == "snapshot"
    assert session.sh("stat -c %y file") == written


def test_appending_through_two_hard_links_loses_nothing(session):
    assert session.sh("echo 1 > a; ln a b; cat b; echo 2 >> a; echo 3 >> b; cat a").split() == list("1123")
