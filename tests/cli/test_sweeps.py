"""What surrounds the model in a command: loading it, and hashing its files."""

import itertools
import shutil
import sys
import weakref
from pathlib import Path

import pytest
from blake3 import blake3

import stages
from stages.models.checkpoint import Checkpoint
from stages.util.files import hash_file
from tests.projects import perplexities, perplexity_in, run_here, shell

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def loads(monkeypatch):
    """The folders that are loaded. No earlier model may then be alive."""
    names, alive, load = [], weakref.WeakSet(), Checkpoint.load

    def counted(self, job):
        assert not alive
        names.append(Path(self.name).name)
        alive.add((loaded := load(self, job)).module)
        return loaded

    monkeypatch.setattr(Checkpoint, "load", counted)
    return names


def test_a_sweep_loads_each_model_once_and_prints_in_the_order_given(loads, capsys, settings):
    shutil.copytree("model", "original")
    Path("original/config.json").write_text(Path("model/config.json").read_text() + "\n")
    words = ["-m", "seqlen=16,32", "model=model,sibling", "protocol=gptq,sliding", "reference=original"]
    run_here("evaluate", *words)
    assert loads == ["model", "original", "model", "sibling"]  # the first is tried before the reference runs
    folders = capsys.readouterr().out.split()
    run_here("evaluate", *words)
    assert len(loads) == 4 and capsys.readouterr().out.split() == folders
    combinations = itertools.product((16, 32), ("model", "sibling"), ("gptq", "sliding"))
    for folder, (seqlen, model, protocol) in zip(folders, combinations, strict=True):
        alone = stages.build("evaluate", **settings | {"model": model, "seqlen": seqlen, "protocol": protocol})
        assert perplexity_in(Path(folder)) == pytest.approx(perplexity_in(alone), rel=1e-6)


def test_a_reference_that_is_also_a_model_is_loaded_once(loads):
    run_here("report", "-m", "seqlen=16,32", "model=model,sibling", "reference=sibling")
    assert loads == ["model", "sibling", "model"]


def test_a_reference_that_fails_fails_only_its_own_runs(loads, capsys):
    with pytest.raises(SystemExit, match="1 of 2 runs failed"):
        run_here("evaluate", "-m", "reference=stranger,sibling")
    assert loads == ["model", "sibling", "model"] and "does not match the reference" in capsys.readouterr().err


def test_a_folder_that_is_written_anew_during_a_sweep_is_loaded_again(loads, monkeypatch, settings):
    expected = perplexity_in(stages.build("evaluate", **settings | {"model": "sibling", "seqlen": 32}))
    shutil.rmtree(".dvc/cache")
    monkeypatch.setattr("stages.cli.evaluate.summary", lambda _: shutil.copy("sibling/model.safetensors", "model"))
    assert perplexity_in(run_here("evaluate", "-m", "seqlen=16,32")) == pytest.approx(expected, rel=1e-6)
    assert loads == ["sibling", "model", "model"]


def test_a_reference_in_another_dtype_has_a_row_of_its_own(no_charts):
    run_here("evaluate", "-m", "reference=sibling", "dtype=float32,bfloat16")
    assert list(perplexities(run_here("report"))) == [
        "sibling (dtype=float32)",
        "sibling (dtype=bfloat16)",
        "model (dtype=float32) against sibling (dtype=float32)",
        "model (dtype=bfloat16) against sibling (dtype=bfloat16)",
    ]


@pytest.mark.parametrize("size", [0, 63, 64, 65, 1000])
def test_a_file_is_hashed_whole_in_blocks(size, tmp_path, monkeypatch):
    monkeypatch.setattr("stages.util.files._PARALLEL_BLOCK", 64)
    content = bytes(number % 251 for number in range(size))
    (tmp_path / "file").write_bytes(content)
    assert hash_file(tmp_path / "file", "blake3") == blake3(content).hexdigest()


def test_hashing_beside_the_imports_gives_the_same_key(settings):
    script = "import runpy, stages.run.steps as steps; steps.LARGE_WEIGHTS = 1\n"
    script += "runpy.run_module('stages.evaluate', run_name='__main__')"
    printed = shell(sys.executable, "-c", script).stdout
    shutil.rmtree(".stages/digests")
    assert Path(printed.strip()) == stages.build("evaluate", **settings)
