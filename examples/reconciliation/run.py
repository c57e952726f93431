"""Uploads the project, runs it as a job, waits for a reviewer, and saves the report. See README.md."""

import io
import json
import os
import sys
import time
import urllib.error
import urllib.request
import zipfile
from pathlib import Path

PROJECT = Path(__file__).parent / "project"
URL = os.environ.get("STOCKADE_URL", "http://127.0.0.1:8000")
STEPS = [
    # With no `egress` of its own it has the tenant's rules, and it is given no credentials.
    {"name": "Install", "command": "cp -r /input project && pip install --verbose ./project"},
    {"name": "Total", "command": "python -m reconcile /input/transactions /output/report.csv", "egress": []},
]


def call(path: str, body: bytes | None = None) -> bytes:
    headers = {"Authorization": f"Bearer {os.environ['STOCKADE_TOKEN']}"}
    try:
        with urllib.request.urlopen(urllib.request.Request(f"{URL}/api/v1{path}", body, headers)) as response:
            return response.read()
    except urllib.error.HTTPError as error:
        sys.exit(json.load(error)["detail"])


def zipped_project() -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path in sorted(PROJECT.rglob("*.*")):
            archive.write(path, path.relative_to(PROJECT.parent))
    return content.getvalue()


def main() -> None:
    upload = json.loads(call("/uploads?name=project.zip&unpack=true", zipped_project()))
    print("Uploaded:", ", ".join(file["path"] for file in upload["files"]))

    request = {"name": "reconciliation", "inputs": [upload["id"]], "steps": STEPS, "wait_seconds": 300}
    job = json.loads(call("/jobs", json.dumps(request).encode()))
    if job["state"] != "succeeded":
        denied = {host for step in job["steps"] for host in step["denied_hosts"]}
        advice = f" Allow {', '.join(denied)} on the Network page." if denied else ""
        sys.exit(f"The job is {job['state']}. {job['reason_detail']}{advice}")
    print(job["steps"][1]["stdout"])
    for skipped in job["publication"]["skipped"]:
        print(f"Not published: {skipped['path']} ({skipped['reason']})")

    (report,) = job["publication"]["artifacts"]
    print(f"Waiting for a reviewer: {URL}/artifacts/{report['id']}", flush=True)
    while json.loads(call(f"/artifacts/{report['id']}"))["state"] == "pending":
        time.sleep(1)
    Path("report.csv").write_bytes(call(f"/artifacts/{report['id']}/content"))
    print("Saved report.csv")


if __name__ == "__main__":
    main()
