import re
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.cli.support import ROOT


def test_the_wheel_holds_templates_static_files_and_the_command(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        entry_points = wheel.read(next(name for name in names if name.endswith("entry_points.txt")))

    for folder in ("templates", "static"):
        files = {f"console/{path.relative_to(ROOT)}" for path in (ROOT / folder).rglob("*") if path.is_file()}
        assert files
        assert files <= names
    assert {"stockade/py.typed", "stockade/cli/main.py", "benchmarks/latencies.py"} <= names
    assert b"stockade = console.cli.main:main" in entry_points


@pytest.mark.parametrize("lock", ["run", "scale", "dev"])
def test_a_lock_satisfies_pyproject_with_hashes_and_no_addresses(lock):
    text = (ROOT / f"requirements/{lock}.txt").read_text()
    pins = dict(re.findall(r"^([\w.-]+)==(\S+).*\n +--hash=sha256:", text, re.MULTILINE))
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = config["project"]["dependencies"] + config["build-system"]["requires"]
    extras = {"run": [], "scale": ["scale"], "dev": ["scale", "dev"]}[lock]
    wanted += [each for extra in extras for each in config["project"]["optional-dependencies"][extra]]
    wanted = [each for each in wanted if not each.startswith("stockade[")]

    for requirement in map(Requirement, wanted):
        version = pins.get(canonicalize_name(requirement.name))
        assert version, f"{requirement} is not locked: run scripts/lock"
        assert version in requirement.specifier, f"{requirement} has changed: run scripts/lock"
    assert "://" not in text
