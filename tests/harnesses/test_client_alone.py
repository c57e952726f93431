"""The client's own distribution works with nothing but what it declares."""

import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

from packaging.requirements import Requirement

from tests.stack import ROOT


def link_with_dependencies(requirements, folder):
    for requirement in map(Requirement, requirements or []):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        installed = metadata.distribution(requirement.name)
        for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(installed.locate_file(top))
        link_with_dependencies(installed.requires, folder)


def test_its_wheel_runs_a_session_without_the_server(shell, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT / "stockade", check=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    (client,) = metadata.distributions(path=[str(site)])
    assert {path.name for path in site.iterdir()} == {
        "stockade",
        f"stockade_client-{client.version}.dist-info",
    }
    assert client.version == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    link_with_dependencies(client.requires, site)

    entry = client.entry_points["stockade"]
    done = shell(
        f"""stockade() {{ python -S -c 'from {entry.module} import {entry.attr} as main; raise SystemExit(main())' "$@"; }}
        python -S -c 'import stockade.cli.attach, stockade.cli.forward; stockade.AsyncClient'
        stockade new alone > /dev/null; stockade completion bash > /dev/null
        echo copied > note; stockade cp note alone:note; stockade run alone cat note""",
        PYTHONPATH=str(site),
    )
    assert done.stdout == "copied\n"
