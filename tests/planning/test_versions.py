import json
import re
import shutil
import subprocess
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import pytest

import stages
from stages import build
from stages.planning import versions
from stages.planning.graph import declarations
from stages.planning.stage import all_stages
from stages.planning.versions import VERSIONS_FILE, current_digest, stage_version
from stages.util.files import PACKAGE
from tests.models import llama_programs
from tests.planning import golden
from tests.projects import ROOT, commands_in, folder_of, ran, shell, write_corpus, write_model, write_shards

VERSIONS = json.loads(VERSIONS_FILE.read_text())
STAGES = list(dict.fromkeys(name.partition("@")[0] for name in declarations()))
GOLDEN = json.loads(golden.GOLDEN_FILE.read_text())


def test_the_code_is_as_recorded_for_its_version():
    advice = "Code that runs models has changed. Run `make versions`, and raise a stage's version if that says so."
    assert golden.current_digests(VERSIONS) == VERSIONS, advice
    assert all(stage_version(stage) == str(GOLDEN[stage]["version"]) for stage in VERSIONS["stages"]), advice


def test_a_model_s_digest_covers_its_own_kind_and_no_reader_or_chart():
    def covered(module):
        return {path.relative_to(PACKAGE).as_posix() for path in versions.covered_files(module)}

    modules = [f"pipeline.{name}" for name in VERSIONS["stages"]] + [f"models.{name}" for name in VERSIONS["kinds"]]
    packages = {name.partition("/")[0] for module in modules for name in covered(module)}
    assert packages.isdisjoint(["corpus", "tokens", "reporting", "config", "planning", "result", "store"])
    assert "scoring/softmax.py" in covered("models.checkpoint") and "scoring/scorer.py" in covered("pipeline.score")
    assert "models/llama/library.py" in covered("models.gguf") - covered("models.checkpoint") - covered(
        "pipeline.score"
    )


def test_an_edit_of_one_kind_of_model_reruns_only_that_kind(monkeypatch):
    from stages.models.checkpoint import Checkpoint
    from stages.models.gguf import GgufModel

    monkeypatch.setitem(versions.recorded_versions()["kinds"], "gguf", "of other code")
    assert (
        stage_version("score", [Checkpoint("a")]) == stage_version("score") != stage_version("score", [GgufModel("a")])
    )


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
        outputs = golden.stage_outputs(folder := tmp_path_factory.mktemp("golden"))
        patch.chdir(folder / "project")
        patch.setenv("LMSTAGES_HOME", str(folder / "home"))
        patch.setattr("stages.corpus.groups.LARGE_BYTES", 0)
        run_the_stages_without_golden_outputs()
    return outputs, seen


def run_the_stages_without_golden_outputs():
    """Their keys hold their code's digest, which must cover all that they run."""
    write_shards("shards", range(3))
    shards = {"model": "model", "dataset": {"path": "shards"}, "workers": 1}
    calibration = {"dataset": {"path": "corpus"}, "nsamples": 3, "seqlen": 32, "device": "cpu"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stages.build("chunk", role="train", eos_between=True, **shards)
        stages.build("overlap", **shards)
        stages.build("imatrix", model="llama", **calibration)
        if llama_programs.HAS_DRY_RUN:
            stages.allocate("F32.gguf", reference="llama", target_size="Q8_0", **calibration)


@pytest.mark.slow
@pytest.mark.newest
def test_the_golden_outputs_are_as_recorded_and_all_the_code_that_made_them_is_in_the_digests(golden_run):
    outputs, seen = golden_run
    assert [name for name, found in outputs.items() if not golden.are_equal(found, GOLDEN[name])] == []
    assert all(name.endswith(tuple(golden.OPTIONAL_ENGINES)) for name in GOLDEN.keys() - outputs.keys())
    assert all_stages().keys() - seen.keys() == (set() if llama_programs.HAS_DRY_RUN else {"prices", "allocate"})
    for stage, files in seen.items():
        ours = {Path(file) for file in files if Path(file).is_relative_to(PACKAGE) and re.search(r"[^_]\.py$", file)}
        ours.discard(PACKAGE / "store/digests.py")  # it only links and hashes finished files
        covered = set(versions.covered_files(f"pipeline.{stage}"))
        if stage in ("prices", "allocate"):  # their settings hold the format's digest
            covered |= set(versions.covered_files("allocation.formats.gguf"))
        if stage in VERSIONS["stages"] or stage == "prices":  # which reads the weights that `importance` has loaded
            covered |= {path for kind in VERSIONS["kinds"] for path in versions.covered_files(f"models.{kind}")}
        if stage in VERSIONS["stages"]:
            ours = {path for path in ours if path.relative_to(PACKAGE).parts[0] in ("models", "scoring", "tensors")}
            ours -= {PACKAGE / "scoring/metrics.py", PACKAGE / "models/engines.py"}  # the second only finds a build
        assert ours - covered == set(), stage


def with_other_code():
    return VERSIONS | {"stages": VERSIONS["stages"] | {"score": VERSIONS["stages"]["score"] | {"digest": "other"}}}


def test_a_new_digest_is_accepted_only_with_equal_outputs_or_a_new_version():
    edited = with_other_code()
    other_outputs = GOLDEN | {"score": GOLDEN["score"] | {"sums": [1.001 * x for x in GOLDEN["score"]["sums"]]}}
    assert golden.needs_new_version(edited, GOLDEN, GOLDEN) == []
    assert golden.needs_new_version(edited, GOLDEN, other_outputs) == ["score"]
    edited["stages"]["score"]["version"] += 1
    assert golden.needs_new_version(edited, GOLDEN, other_outputs) == []


def test_a_change_to_an_engine_that_is_not_installed_is_not_accepted():
    edited = with_other_code()
    outputs = {name: found for name, found in GOLDEN.items() if "llama_cpp" not in name}
    assert golden.needs_new_version(edited, GOLDEN, outputs) == []
    recorded = GOLDEN | {"score: llama_cpp": GOLDEN["score: llama_cpp"] | {"code": "of other code"}}
    assert golden.needs_new_version(edited, recorded, outputs) == ["score: llama_cpp"]


def digest_of(root, **modules):
    package = root / "package"
    package.mkdir(parents=True)
    for name, text in modules.items():
        (package / f"{name}.py").write_text(text)
    return versions.code_digest(versions.imported_files(package, "main"))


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
    script = "import sys; from stages.planning.versions import *; "
    script += "print(*(code_digest(covered_files(module)) for module in sys.argv[1:]))"
    modules = [f"pipeline.{stage}" for stage in STAGES] + [f"models.{kind}" for kind in VERSIONS["kinds"]]
    assert shell(python, "-c", script, *modules, cwd=ROOT).stdout.split() == list(map(current_digest, modules))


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
    assert after_edit("pipeline/score.py", 'f"Scoring {', 'f"Running {') == ([], before)  # which only plans the step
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
