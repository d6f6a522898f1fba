import os
import shutil
import signal
import sys
import time
from collections import Counter

import numpy as np
import pytest

from stages import build
from stages.messages import UserError
from tests.projects import command, contents, damage, finish, folder_of, prose, ran, shell, start

pytestmark = pytest.mark.usefixtures("project")
RESUMED = {"tokenize": ["tokenize@eval"], "evaluate": ["score", "evaluate"]}


def test_eight_processes_compute_each_stage_once():
    processes = [start("python", "-m", "stages.chunk") for _ in range(8)]
    results = [finish(process) for process in processes]
    counts = Counter(step for done in results for step in ran(done.stderr))
    assert len(counts) == 9 and set(counts.values()) == {1}
    assert len({done.stdout for done in results}) == 1


@pytest.mark.filterwarnings("ignore:The cache file")
@pytest.mark.parametrize("harm", [damage, lambda path: os.truncate(path, path.stat().st_size // 2), os.unlink])
def test_harm_to_any_stored_file_gives_the_right_bytes(project, settings, harm):
    good = contents(build("chunk", **settings, role="train"))
    patterns = (".dvc/cache/files/md5/*/*", ".dvc/cache/runs/*/*/*", ".stages/memo/*", ".stages/results/chunk*/data/*")
    for pattern in (*patterns, ".stages/digests/*"):
        for path in sorted(project.glob(pattern))[::2]:
            path.chmod(0o644)
            harm(path)
        assert contents(build("chunk", **settings, role="train")) == good
        shutil.rmtree(project / ".stages/memo")
        assert contents(build("chunk", **settings, role="train")) == good


@pytest.mark.parametrize("stage, words", [("tokenize", 8_000_000), ("evaluate", 100_000)])
def test_a_killed_run_resumes_from_its_finished_parts(project, settings, tmp_path, stage, words):
    (project / "corpus/test.txt").write_text(" ".join([prose(100_000)] * (words // 100_000)))
    process = start(sys.executable, "-m", f"stages.{stage}", "role=eval", "workers=1")
    while len(list(project.glob(".stages/work/*/parts/*.npz"))) < 2:  # the scorer's first file is the size of a part
        assert process.poll() is None, "it ended before any part was saved"
        time.sleep(0.002)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    done = command(stage, "role=eval")
    assert "Resuming" in done.stderr and ran(done.stderr) == RESUMED[stage]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LMSTAGES_HOME", str(tmp_path / "unbroken"))
        unbroken = build(stage, **settings, role="eval")
    name = "nll.npy" if stage == "evaluate" else "data/values.npy"
    np.testing.assert_allclose(np.load(folder_of(done) / name), np.load(unbroken / name), atol=1e-5)


def test_a_full_disk_gives_a_message_and_stores_nothing_wrong(project, settings, tmp_path):
    (project / "corpus/train.txt").write_text(prose(200_000))
    build("tokenizer", **settings)
    full = shell("bash", "-c", "ulimit -f 100; exec python -m stages.tokenize role=train", succeeds=False)
    assert "disk is full" in full.stderr
    words = [f"{key}={value}" for key, value in settings.items()]
    fresh = command("tokenize", "role=train", *words, LMSTAGES_HOME=tmp_path / "fresh")
    assert contents(folder_of(command("tokenize", "role=train"))) == contents(folder_of(fresh))


def test_a_file_that_changes_while_it_is_read_is_not_stored(project, settings, monkeypatch):
    from stages.pipeline import download

    def write_rows(*arguments, original=download.write_rows):
        counts = original(*arguments)
        (project / "corpus/train.txt").write_text("rewritten")
        return counts

    monkeypatch.setattr(download, "write_rows", write_rows)
    with pytest.raises(UserError, match="corpus/train.txt changed while download@train was reading it"):
        build("download", **settings, role="train")
    assert not list(project.glob(".dvc/cache/runs/*"))
