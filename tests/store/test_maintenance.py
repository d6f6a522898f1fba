"""Cleaning, and homes and processes in unusual states."""

import os
import shutil
import sys
import weakref
from pathlib import Path

import pytest
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import stages
from stages import build
from stages.store.dvc_cache import Store
from stages.store.home import Home
from stages.store.outputs import all_outputs
from tests.projects import contents, folder_of, perplexities, prose, ran, run_here, shell

pytestmark = pytest.mark.usefixtures("project", "no_charts")


def stored_stages():
    return sorted(result.stage for result in all_outputs(Store.of(Home.find())))


def test_clean_keeps_scores_unless_it_is_asked_to_remove_them_and_always_keeps_results(settings, steps):
    build("evaluate", **settings)
    before = perplexities(run_here("report"))
    run_here("cache", "clean", "--older-than", "0")
    assert stored_stages() == ["evaluate", "score"] and perplexities(run_here("report")) == before
    steps()
    build("evaluate", **settings)
    assert "score" not in steps()
    run_here("cache", "clean", "--older-than", "0", "--scores")
    assert stored_stages() == [] and perplexities(run_here("report")) == before


def test_clean_spares_the_inputs_of_a_run_in_progress(settings, during_scoring):
    build("sample", **settings)
    build("reference", **settings, reference="sibling")
    for path in (*Path(".dvc/cache").glob("runs/*/*/*"), *Path(".stages").glob("results/*")):
        os.utime(path, (0, 0))
    during_scoring(lambda: run_here("cache", "clean", "--older-than", "0", "--scores"))
    assert (build("evaluate", **settings, reference="sibling") / "kl.npy").exists()
    assert "reference" in stored_stages() and "sample" not in stored_stages()
    assert not list(Path(".dvc/cache").glob("locks/running/*"))


def test_clean_reads_the_lock_file_of_a_version_aware_remote(settings):
    build("sample", **settings)
    (sample,) = (result for result in all_outputs(Store.of(Home.find())) if result.stage == "sample")
    files = [
        {"relpath": name, "md5": md5, "cloud": {"team": {"version_id": "1"}}} for name, md5 in sample.listing.items()
    ]
    Path("dvc.lock").write_text(
        yaml.safe_dump({"stages": {"sample": {"outs": [{"path": "out/sample", "files": files}]}}})
    )
    run_here("cache", "clean", "--older-than", "0")
    assert stored_stages() == ["sample"]


@pytest.mark.parametrize("words", [["cache", "pull"], ["cache", "push"], ["sample", "pull=true"]])
def test_a_version_aware_remote_is_refused_with_the_reason(words):
    remote = "[core]\nremote = team\n['remote \"team\"']\nurl = s3://bucket/team\nversion_aware = true\n"
    Path(".dvc/config").write_text(remote)
    with pytest.raises(SystemExit, match="version-aware.*Add an ordinary remote"):
        run_here(*words)


def test_a_forked_child_s_exit_leaves_the_parent_s_results():
    model, tokenizer = AutoModelForCausalLM.from_pretrained("model"), AutoTokenizer.from_pretrained("model")
    result = stages.perplexity(model, tokenizer, [prose(99)])
    sample = build("sample", dataset=[prose(99, 1)], model="model")
    if (child := os.fork()) == 0:
        weakref.finalize._exitfunc()  # what Python does at exit
        os._exit(0)
    os.waitpid(child, 0)
    assert len(result.nll) == result.tokens_scored and (sample / "input_ids.npy").exists()
    folder = result.folder
    del result
    assert not folder.exists()


def test_a_read_only_home_is_served_and_new_results_go_elsewhere(project, settings, tmp_path):
    """The home is mounted read-only, since root ignores permissions."""
    if not shutil.which("unshare") or os.system("unshare --map-root-user --mount true 2>/dev/null"):
        pytest.skip("needs unshare, to mount a folder read-only")

    def read_only(module, *words):
        script = 'mount --bind -o ro "$PWD" "$PWD" && cd "$PWD" && exec "$@"'
        words = ["sh", "-c", script, "sh", sys.executable, "-m", f"stages.{module}", *words]
        return shell("unshare", "--map-root-user", "--mount", *words, XDG_CACHE_HOME=tmp_path / "own")

    expected, before = build("evaluate", **settings), contents(project)
    done = read_only("evaluate", "workers=1")
    assert (folder_of(done), ran(done.stderr)) == (expected, [])
    done = read_only("evaluate", "protocol.name=mine")
    assert ran(done.stderr) == ["evaluate"] and "is read-only" in done.stderr
    assert folder_of(done).is_relative_to(tmp_path / "own")
    assert list(perplexities(folder_of(read_only("report")))) == ["model"]
    assert contents(project) == before
