"""The package as users install it. Its dependencies come from this environment, which has them already."""

import re
import shutil
import sys

import pytest

from tests.projects import ROOT, shell, write_model

API = "import stages; print(stages.__file__, tuple(stages.calibration('pydocs', 'model', 3, 16).shape))"


@pytest.mark.newest
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_commands_and_the_api_work_in_an_empty_folder(source, tmp_path):
    copy, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    for name in ("stages", "conf", "study"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "dvc.yaml", "params.yaml"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        shell(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        shell("bash", "-c", "git init -q && git add --all && git commit -qm source", cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--target", site]
    shell(sys.executable, "-m", "pip", "install", *options, requirement)
    write_model(work / "model")

    user = {"cwd": work, "PYTHONPATH": site, "LMSTAGES_HOME": None, "XDG_CACHE_HOME": tmp_path / "cache"}
    assert shell("python", "-c", API, **user).stdout.split(maxsplit=1) == [
        str(site / "stages/__init__.py"),
        "(3, 16)\n",
    ]
    folder = shell("python", "-m", "stages.chunk", "model=model", "role=train", **user).stdout
    assert folder.startswith(str(tmp_path / "cache/lmstages")) or sys.platform != "linux"
    words = ["evaluate", "model", "limit=2"]
    done = (
        shell(site / "bin/lmstages", *words, **user)
        if source == "wheel"
        else shell("python", "-m", "stages", *words, **user)
    )
    assert "Perplexity on pydocs" in done.stderr and (site / "bin/lmstages").exists()
    assert [path.name for path in work.iterdir()] == ["model"]

    shell("python", "-m", "stages.init", ".", **user)
    (work / "params.yaml").write_text("model: model\n")
    shell("dvc", "repro", "download@eval", **user)
    assert (work / "out/eval/download/manifest.json").exists()
    assert (site / "stages/reporting/page.html").exists()
    shell("python", "-m", "stages.init", "paper", "--study", **user)
    assert (work / "paper/compress.py").read_bytes() == (ROOT / "study/compress.py").read_bytes()


def test_the_changelog_opens_with_this_version():
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    sections = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    assert sections[0] == version and len(set(sections)) == len(sections)
