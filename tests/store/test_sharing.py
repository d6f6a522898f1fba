import json
import os
import stat

import pytest

from stages import build
from stages.store.dvc_cache import Store
from stages.store.home import Home
from stages.util.files import md5_of
from tests.projects import command, contents, damage, folder_of, ran, shell

pytestmark = pytest.mark.usefixtures("project")


def new_home(folder, config):
    (folder / ".dvc").mkdir(parents=True)
    (folder / ".dvc/config").write_text(config)
    return folder


def objects(root):
    return set(root.glob("files/md5/*/*"))


def words(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def test_push_then_pull_all_or_on_demand(project, settings, remote, tmp_path):
    sample, evaluation = (contents(build(stage, **settings)) for stage in ("sample", "evaluate"))
    command("cache", "push")
    assert "Pushed 0 files" in command("cache", "push").stderr

    everything = new_home(tmp_path / "everything", remote)
    command("cache", "pull", LMSTAGES_HOME=everything)
    done = command("evaluate", *words(settings), LMSTAGES_HOME=everything)
    assert (ran(done.stderr), contents(folder_of(done))) == ([], evaluation)

    on_demand = new_home(tmp_path / "on-demand", remote)
    done = command("sample", *words(settings), "nsamples=4", "pull=true", LMSTAGES_HOME=on_demand)
    assert (ran(done.stderr), contents(folder_of(done))) == ([], sample)
    assert len(objects(on_demand / ".dvc/cache")) < len(objects(everything / ".dvc/cache")) / 2 + 5


@pytest.mark.parametrize("remote", ["directory"], indirect=True)
def test_a_machine_with_no_hub_and_no_corpus_works_from_the_remote(corpora, remote, tmp_path):
    given = {"dataset": "ptb_new", "model": "distilbert/distilgpt2", "nsamples": 4}
    build("sample", **given)
    command("cache", "push")
    cut_off = {"HF_HOME": tmp_path / "hub", "HF_HUB_OFFLINE": 1, "LMSTAGES_DATA": None, "LMSTAGES_PULL": 1}
    done = command("sample", *words(given), "seed=1", LMSTAGES_HOME=new_home(tmp_path / "far", remote), **cut_off)
    assert ran(done.stderr) == ["sample"]
    assert contents(folder_of(done)) == contents(build("sample", **given, seed=1))


@pytest.mark.parametrize("remote", ["directory"], indirect=True)
def test_a_damaged_file_in_the_remote_is_not_used(settings, remote, tmp_path):
    folder = build("sample", **settings)
    command("cache", "push")
    md5 = md5_of((folder / "input_ids.npy").read_bytes())
    damage(tmp_path / "remote/files/md5" / md5[:2] / md5[2:])
    other = new_home(tmp_path / "other", remote)
    done = command("sample", *words(settings), "nsamples=4", "pull=true", LMSTAGES_HOME=other)
    assert "in the remote is damaged" in done.stderr
    assert contents(folder_of(done)) == contents(folder)


def test_a_list_of_files_cannot_name_a_path_outside_its_folder(project):
    store = Store.of(Home(project))
    for name, accepted in (("data/a", True), ("../a", False), ("/a", False)):
        tree = json.dumps([{"md5": "0" * 32, "relpath": name}]).encode()
        with store.writing(store.path(f"{md5_of(tree)}.dir")) as temporary:
            temporary.write_bytes(tree)
        assert (store.listing(f"{md5_of(tree)}.dir") is not None) == accepted


def test_no_remote_is_a_clear_error():
    assert "dvc remote add" in command("cache", "push", succeeds=False).stderr


def test_two_homes_share_one_group_writable_cache(settings, tmp_path):
    config = f"[cache]\ndir = {tmp_path / 'cache'}\nshared = group\n"
    first, second = (
        command("chunk", *words(settings), LMSTAGES_HOME=new_home(tmp_path / name, config)) for name in ("one", "two")
    )
    assert ran(first.stderr) and ran(second.stderr) == []
    assert contents(folder_of(first)) == contents(folder_of(second))
    shared = [path for path in (tmp_path / "cache").rglob("*") if path.is_dir() or "files" not in path.parts]
    assert all(path.stat().st_mode & stat.S_IWGRP for path in shared)
    assert not list((tmp_path / "cache").rglob("*.db"))


def test_list_verify_and_clean(project, settings, steps):
    old, new = (build("sample", **settings, seed=seed) for seed in (1, 2))
    lines = command("cache", "list").stdout.splitlines()
    assert len(lines) == 7 and "seed: 2" in lines[0] and " MB " in lines[0]

    store = Store.of(Home(project))
    md5 = md5_of((new / "input_ids.npy").read_bytes())
    command("cache", "verify")
    damage(store.path(md5))
    assert md5[2:] in command("cache", "verify", succeeds=False).stderr
    command("cache", "verify")

    (project / "own.txt").write_text("a user's own data")
    shell("dvc", "add", "own.txt")
    for record in store.records():
        if record.outputs[0].startswith(old.name.partition("-")[2]):
            os.utime(record.path, (0, 0))
    before = objects(store.root)
    assert "seed: 1" in command("cache", "clean", "--dry-run").stdout and objects(store.root) == before
    assert "Removed 1 outputs" in command("cache", "clean").stderr
    steps()
    build("chunk", **settings, role="train")
    assert steps() == []
    command("cache", "clean", "--older-than", "0")
    assert [path.read_text() for path in objects(store.root)] == ["a user's own data"]
