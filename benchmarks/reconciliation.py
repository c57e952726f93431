"""The reconciliation example, from the job's request to its validated artifact, in each runtime class."""

import io
import os
import shutil
import zipfile
from functools import partial
from pathlib import Path

from benchmarks.environment import Environment, Rows, peer
from benchmarks.installation import TENANT
from benchmarks.peers import Docker
from benchmarks.sampling import Series, Target, interleave, row
from runtimes.storage.volumes import USER_ID

_PACKAGE = Path(__file__).resolve().parent
# A wheel has it inside the package, and a checkout beside it.
PROJECT = (
    next(top for top in (_PACKAGE, _PACKAGE.parent) if (top / "examples").is_dir())
    / "examples/reconciliation/project"
)
# Its one dependency is installed from a wheel beside it, so that no mirror's speed is measured.
INSTALL = "cp -r /input project && pip install --no-index --find-links /input ./project"
TOTAL = "python -m reconcile /input/transactions /output/report.csv"
_DEPENDENCY = {
    "tabulate.py": "def tabulate(rows, *arguments, **options):\n    return '\\n'.join(map(str, rows))\n",
    "tabulate-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: tabulate\nVersion: 1\n",
    "tabulate-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
    "tabulate-1.dist-info/RECORD": "",
}
_VARIANTS = {
    "gvisor": ("gvisor-no-directfs", {"directfs": "off"}),
    "docker": ("docker-runsc", {"oci_runtime": "runsc"}),
}


def _zipped(files: dict[str, str] | dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def _classes(env: Environment) -> list[str]:
    operator = env.installation.operator
    for driver in [
        each["name"] for each in operator("GET", "/runtime-classes")["items"] if each["name"] in _VARIANTS
    ]:
        operator(
            "POST", "/runtime-classes", name=_VARIANTS[driver][0], driver=driver, options=_VARIANTS[driver][1]
        )
    usable = [each for each in operator("GET", "/runtime-classes")["items"] if not each["unavailable"]]
    operator("PATCH", f"/tenants/{TENANT}", runtime_classes=[each["name"] for each in usable])
    return [each["name"] + ("" if each["isolates"] else " (emulated)") for each in usable]


def reconciliation(env: Environment) -> Rows:
    sources = (path for path in PROJECT.rglob("*.*") if path.suffix != ".pyc")
    files = {str(path.relative_to(PROJECT)): path.read_bytes() for path in sources}
    files["tabulate-1-py3-none-any.whl"] = _zipped(_DEPENDENCY)
    upload = env.api("POST", "/uploads?name=project.zip&unpack=true", _zipped(files))["id"]

    def job(runtime_class: str) -> None:
        steps = [{"command": INSTALL}, {"command": TOTAL}]
        done = env.api(
            "POST", "/jobs", runtime_class=runtime_class, inputs=[upload], steps=steps, wait_seconds=300
        )
        if done["state"] != "succeeded" or [each["path"] for each in done["publication"]["artifacts"]] != [
            "report.csv"
        ]:
            raise RuntimeError(
                f"The job is {done['state']}: {done['reason_detail']} {done['steps'][0]['stderr']}"
            )

    top = env.installation.layout.data / "by-docker"
    places = {"input": "/input", "workspace": "/workspace", "home": "/home/user", "output": "/output"}

    def prepare_folders() -> None:
        shutil.rmtree(top, ignore_errors=True)
        for name in places:
            (top / name).mkdir(parents=True)
            os.chown(top / name, USER_ID, USER_ID)
        zipfile.ZipFile(io.BytesIO(_zipped(files))).extractall(top / "input")

    def by_docker(docker: Docker) -> None:
        options = (
            *(f"--volume={top / name}:{there}" for name, there in places.items()),
            "--workdir=/workspace",
            "--env=HOME=/home/user",
        )
        for step in (INSTALL, TOTAL):
            docker.run("bash", "-c", step, options=options)
        (top / "output/report.csv").read_bytes()

    own = [
        Series(f"Reconciliation on {name}", partial(job, name.split()[0]), after=env.api.delete_all)
        for name in _classes(env)
    ]
    other = peer(
        lambda: Series("The same steps by docker run", partial(by_docker, env.docker), prepare_folders)
    )
    env.installation.wait_for_spares()
    interleave(env.count(7), *own, other)
    return [row(each, other, Target("ratio", 1.3) if each is own[0] else None) for each in own]
