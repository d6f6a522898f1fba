import json
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from stages import build
from stages.run import versions
from stages.run.graph import declarations
from stages.run.versions import VERSIONS_FILE, current_digest, stage_modules, stage_version
from stages.util.files import PACKAGE
from stages.util.keys import STAGE_ORDER
from tests.projects import ROOT, commands_in, folder_of, ran, shell, write_corpus, write_model
from tests.versions import golden

VERSIONS = json.loads(VERSIONS_FILE.read_text())
STAGES = list(dict.fromkeys(name.partition("@")[0] for name in declarations()))
GOLDEN = json.loads(golden.GOLDEN_FILE.read_text())


@pytest.mark.parametrize("stage", VERSIONS)
def test_the_code_is_as_recorded_for_its_version(stage):
    advice = f"The code of the {stage} stage has changed. Run `make versions`, and raise its version if that says so."
    assert current_digest(stage) == VERSIONS[stage]["digest"], advice
    assert stage_version(stage) == str(GOLDEN[stage]["version"]), advice


@pytest.fixture(scope="module")
def golden_run(tmp_path_factory):
    """The golden outputs, and the package's files that ran inside each stage."""
    seen = defaultdict(set)

    def watched(process, function, *arguments):
        files = seen[function.__module__.rpartition(".")[2]]
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            return function(*arguments)
        finally:
            sys.setprofile(None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stages.run.runner.run_in", watched)
        return golden.stage_outputs(tmp_path_factory.mktemp("golden")), seen


@pytest.mark.slow
@pytest.mark.newest
def test_the_golden_outputs_are_as_recorded_and_all_the_code_that_made_them_is_in_the_digests(golden_run):
    outputs, seen = golden_run
    assert [name for name, found in outputs.items() if not golden.are_equal(found, GOLDEN[name])] == []
    assert all(name.endswith(tuple(golden.OPTIONAL_ENGINES)) for name in GOLDEN.keys() - outputs.keys())
    assert seen.keys() == set(STAGE_ORDER)
    for stage, files in seen.items():
        ours = {Path(file) for file in files if Path(file).is_relative_to(PACKAGE) and re.search(r"[^_]\.py$", file)}
        ours.discard(PACKAGE / "store/digests.py")  # it only links and hashes finished files
        assert ours <= set(versions.imported_files(PACKAGE, *stage_modules(stage))), stage


def test_a_new_digest_is_accepted_only_with_equal_outputs_or_a_new_version():
    edited = VERSIONS | {"score": VERSIONS["score"] | {"digest": "of other code"}}
    other_outputs = GOLDEN | {"score": GOLDEN["score"] | {"sums": [1.001 * x for x in GOLDEN["score"]["sums"]]}}
    assert golden.needs_new_version(edited, GOLDEN, GOLDEN) == []
    assert golden.needs_new_version(edited, GOLDEN, other_outputs) == ["score"]
    edited["score"]["version"] += 1
    assert golden.needs_new_version(edited, GOLDEN, other_outputs) == []


def test_a_change_to_an_engine_that_is_not_installed_is_not_accepted():
    edited = VERSIONS | {"score": VERSIONS["score"] | {"digest": "of other code"}}
    outputs = {name: found for name, found in GOLDEN.items() if "llama_cpp" not in name}
    assert golden.needs_new_version(edited, GOLDEN, outputs) == []
    recorded = GOLDEN | {"score: llama_cpp": GOLDEN["score: llama_cpp"] | {"code": "of other code"}}
    assert golden.needs_new_version(edited, recorded, outputs) == ["score: llama_cpp"]


def digest_of(root, **modules):
    package = root / "package"
    package.mkdir(parents=True)
    for name, text in modules.items():
        (package / f"{name}.py").write_text(text)
    return versions.code_digest(package, "package.main")


@pytest.mark.parametrize(
    ("helper", "is_same"),
    [
        ('"""About it."""\n\n\ndef size( x ):  # why\r\n  """Doc."""\n  say(f"other {x}")\n  return (x +\n 1)', True),
        ("def size(x):\n    say('it')\n    return x + 2", False),
        ("def size(x):\n    say('it')\n    return x + 1.0", False),
        ("def size(x):\n    return x + 1", False),
    ],
)
def test_the_digest_follows_imported_code_but_not_comments_or_messages(tmp_path, helper, is_same):
    main = "def run():\n    from package.helper import size\n"
    before = digest_of(tmp_path / "a", main=main, helper="def size(x):\n    say('it')\n    return x + 1", unused="a")
    assert (digest_of(tmp_path / "b", main=main, helper=helper, unused="b") == before) == is_same


@pytest.mark.parametrize("python", ["python3.10", "python3.11", "python3.12", "python3.13", "python3.14"])
def test_every_python_gives_the_same_digests(python):
    if not shutil.which(python) or subprocess.run([python, "-V"], capture_output=True).returncode:
        pytest.skip(f"needs {python} on PATH")
    script = (
        "import pathlib, sys; from stages.run.versions import code_digest; "
        "print(*(code_digest(pathlib.Path('stages'), *modules.split()) for modules in sys.argv[1:]))"
    )
    modules = [" ".join(stage_modules(stage)) for stage in STAGES]
    assert shell(python, "-c", script, *modules, cwd=ROOT).stdout.split() == list(map(current_digest, STAGES))


@pytest.mark.slow
def test_edits_to_the_package_rerun_a_model_only_if_they_could_change_its_scores(tmp_path, monkeypatch):
    copy = tmp_path / "copy"
    for name in ("stages", "conf"):
        shutil.copytree(ROOT / name, copy / name)
    for name in ("dvc.yaml", "params.yaml"):
        shutil.copy(ROOT / name, copy)
    monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path / "home"))
    settings = {"model": write_model(tmp_path / "model"), "dataset.path": write_corpus(tmp_path / "corpus")}
    first = build("evaluate", **settings)

    def edit(name, old, new):
        path = copy / "stages" / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def after_edit(name, old, new, **more):
        edit(name, old, new)
        words = [f"{key}={value}" for key, value in (settings | more).items()]
        done = shell(sys.executable, "-m", "stages.evaluate", *words, cwd=copy, PYTHONPATH=copy)
        return ran(done.stderr), json.loads((folder_of(done) / "metrics.json").read_text())

    before = json.loads((first / "metrics.json").read_text())
    assert after_edit("util/ragged.py", "class Ragged:", "# A comment.\nclass Ragged:") == ([], before)
    assert after_edit("scoring/scorer.py", "There is no token to score", "Nothing to score") == ([], before)
    # A fix to a reader reruns the stages that use it. Their bytes are the same, so no model runs.
    steps, metrics = after_edit("corpus/conversations.py", "\n\n\ndef ", "\nMENDED = True\n\n\ndef ")
    assert "download@eval" in steps and "score" not in steps and metrics == before
    loss = '"loss": _Rate("nll", "token"),'
    steps, metrics = after_edit("scoring/metrics.py", loss, loss + '"nats_per_byte": _Rate("nll", "byte"),')
    assert steps == ["evaluate"] and metrics["nats_per_byte"] > 0

    # A new key takes one line in the schema, and a field and its use in the stage.
    edit(
        "config/schema.py", "    pull: bool", '    skip: int | None = key(None, "Windows to leave out")\n    pull: bool'
    )
    edit("pipeline/chunk.py", "    words: str\n", "    words: str\n    skip: int | None\n")
    steps, metrics = after_edit("pipeline/chunk.py", "(settings.limit)", "(settings.limit)[settings.skip :]", skip=2)
    assert metrics["windows"] == before["windows"] - 2
    report = shell(sys.executable, "-m", "stages.report", cwd=copy, PYTHONPATH=copy)
    assert "they differ in skip" in report.stderr and any("skip=2" in line for line in commands_in(folder_of(report)))

    steps, metrics = after_edit("windows/plan.py", "self.length[index]], np.int64)", "self.length[index]], int) // 2")
    assert "score" in steps and metrics["perplexity"] != pytest.approx(before["perplexity"], rel=1e-3)
