import json
import os
import shutil
import time

import numpy as np
import pytest

from stages import build
from stages.cli.init import init
from stages.messages import DataWarning, UserError
from tests.projects import contents, prose, write_model, write_tokenizer

pytestmark = pytest.mark.usefixtures("project")


def test_a_change_reruns_only_the_stages_that_it_touches(settings, steps):
    first = build("sample", **settings)
    assert set(steps()) == {
        "tokenizer",
        "download@train",
        "detokenize@train",
        "tokenize@train",
        "chunk@train",
        "sample",
    }
    assert build("sample", **settings, workers=1) == first
    assert steps() == []
    assert build("sample", **settings, seed=1) != first
    assert steps() == ["sample"]
    build("sample", **settings, seqlen=8)
    assert steps() == ["chunk@train", "sample"]
    assert build("sample", **settings | {"model": "sibling"}) == first
    assert steps() == []
    build("sample", **settings | {"model": "stranger"})
    assert steps() == ["tokenizer", "tokenize@train", "chunk@train", "sample"]


def test_evaluating_reads_no_train_split(settings, steps):
    build("evaluate", **settings)
    assert not [step for step in steps() if step.endswith("train")]


def test_ptb_and_ptb_new_share_a_download(project, monkeypatch, steps):
    (project / "data/ptb").mkdir(parents=True)
    (project / "data/ptb/ptb.train.txt").write_text(" a b \n c \n")
    monkeypatch.setenv("LMSTAGES_DATA", "data")
    with pytest.warns(DataWarning, match="not canonical"):
        texts = [build("detokenize", dataset=name, role="train") / "data/values.npy" for name in ("ptb", "ptb_new")]
    assert [np.load(text).tobytes() for text in texts] == [b"a b\n\nc", b"a b c"]
    assert steps() == ["download@train", "detokenize@train", "detokenize@train"]


def test_an_edit_is_noticed_though_size_and_time_are_kept(project, settings):
    path = project / "corpus/train.txt"
    time.sleep(0.05)  # long enough for the file's digest to be remembered
    before, status = build("sample", **settings), path.stat()
    path.write_text(path.read_text()[::-1])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert build("sample", **settings) != before


def test_a_new_file_in_the_folder_is_noticed(project, settings):
    before = build("download", **settings, role="train")
    (project / "corpus/train-2.txt").write_text(prose(50))
    assert build("download", **settings, role="train") != before


def test_a_changed_tokenizer_or_checkpoint_is_noticed(project, settings, steps):
    build("evaluate", **settings)
    steps()
    write_model(project / "model", seed=5)
    build("evaluate", **settings)
    assert steps() == ["score", "evaluate"]
    write_tokenizer(project / "model", seed=5)
    build("evaluate", **settings)
    assert "tokenize@eval" in steps()


def test_a_moved_project_reruns_nothing(project, settings, steps, monkeypatch):
    before = contents(build("report", **settings))
    moved = project.with_name("moved")
    shutil.copytree(project, moved)
    monkeypatch.chdir(moved)
    shutil.rmtree(project)
    steps()
    assert contents(build("report", **settings)) == before
    assert steps() == []


def test_outputs_hold_no_path_and_repeat_byte_for_byte(project, settings, monkeypatch):
    settings |= {"dataset.path": project / "corpus", "model": project / "model"}
    first = [contents(build(stage, **settings)) for stage in ("sample", "evaluate")]
    init(project / "other")
    shutil.copy("conf/config.yaml", "other/conf")
    monkeypatch.setenv("LMSTAGES_HOME", str(project / "other"))
    assert [contents(build(stage, **settings, workers=1)) for stage in ("sample", "evaluate")] == first
    assert not [name for files in first for name, content in files.items() if str(project).encode() in content]


def test_writing_to_a_result_harms_nothing(settings, steps):
    folder = build("sample", **settings)
    before = contents(folder)
    (folder / "input_ids.npy").write_bytes(b"mine")
    steps()
    assert contents(build("sample", **settings)) == before
    assert steps() == []


def test_the_reference_runs_once_for_all_candidates(project, settings, steps):
    write_model(project / "third", seed=2)
    folders = [
        build("evaluate", **settings | {"model": name}, reference="model") for name in ("sibling", "third", "model")
    ]
    assert steps().count("reference") == 1
    divergences = [json.loads((folder / "metrics.json").read_text())["kl_divergence"] for folder in folders]
    assert min(divergences[:2]) > 0.1 and divergences[2] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("key", ["reference", "tokenizer"])
def test_another_tokenizer_of_the_same_size_is_refused(settings, key):
    with pytest.raises(UserError, match="tokenizer does not match .* ids stand for other tokens"):
        build("evaluate", **settings, **{key: "stranger"})


def test_a_mixture_has_exact_counts_from_each_source_s_own_sample(settings, steps):
    sources = [{"name": "files", "path": "corpus", "weight": 1}, {"name": "pydocs", "weight": 3}]
    own = np.load(build("sample", **settings | {"nsamples": 2}) / "input_ids.npy")
    steps()
    folder = build("sample", dataset={"name": "mixture", "sources": sources}, model="model", nsamples=8)
    assert steps().count("sample") == 2  # pydocs and the mixture
    mixed = np.load(folder / "input_ids.npy")
    assert mixed.shape == (8, 32) and sum(row in own.tolist() for row in mixed.tolist()) == 2
    counts = json.loads((folder / "manifest.json").read_text())["counts"]
    assert [source["nsamples"] for source in counts["sources"]] == [2, 6]
