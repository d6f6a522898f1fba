"""The real `dvc`, against the store that writes its cache directly."""

import json
import re
import shutil

from stages import build
from tests.projects import command, contents, damage, perplexities, ran, run_here, shell


def dvc(*words, **options):
    return shell("dvc", *words, **options)


def commit():
    shell("git", "add", "--all")
    shell("git", "commit", "--quiet", "--message", "work")


def computed(done):
    return [name for name in re.findall(r"Running stage '(.*)'", done.stdout) if name != "configure"]


def test_repro_and_the_api_reuse_each_other_s_results(project, settings, steps):
    build("chunk", **settings, role="train")
    build("evaluate", **settings)
    assert computed(dvc("repro")) == ["sample", "report"]
    steps()
    assert contents(build("sample", **settings)) == contents(project / "out/sample")
    assert steps() == []
    assert computed(dvc("repro")) == []

    with (project / "conf/dataset/files.yaml").open("a") as file:
        file.write("sampler: chunks\n")
    assert "out of date" in dvc("repro", "-f", "-s", "sample", succeeds=False).stderr
    assert computed(dvc("repro", "sample"))[-1] == "sample"


def test_repro_names_a_restored_evaluation_and_shares_a_mixture(project, no_charts):
    params = "dataset: {name: mixture, sources: [{path: corpus}, {name: pydocs}]}\neval_dataset.path: corpus\n"
    mixture = {"name": "mixture", "sources": [{"path": "corpus"}, {"name": "pydocs"}]}
    build("report", dataset=mixture, eval_dataset={"path": "corpus"}, model="model")
    (project / "model").rename(project / "renamed")
    (project / "params.yaml").write_text(params + "model: renamed\n")
    assert computed(dvc("repro")) == ["report"]
    assert list(perplexities(run_here("report"))) == ["model", "renamed"]


def test_experiments_metrics_and_plots(project, settings):
    for model in ("model", "sibling"):
        build("report", **settings | {"model": model})
    dvc("repro")
    commit()
    assert computed(dvc("exp", "run", "-S", "model=sibling")) == []
    perplexity = json.loads((project / "out/evaluate/metrics.json").read_text())["perplexity"]
    assert f"{perplexity:.5f}".rstrip("0") in dvc("metrics", "show").stdout
    change = json.loads(dvc("metrics", "diff", "--json").stdout)["out/evaluate/headline.json"]["perplexity"]
    assert change["new"] == perplexity != change["old"]
    dvc("plots", "show")
    assert "mean_nll" in (project / "dvc_plots/index.html").read_text()


def test_a_dataset_with_one_role_leaves_the_other_branch_empty(project, settings):
    build("report", **settings, **{"dataset.split": None})
    with (project / "params.yaml").open("a") as file:
        file.write("dataset.split: null\n")
    assert computed(dvc("repro")) == []
    assert [path.name for path in (project / "out/sample").glob("*.*")] == ["manifest.json"]
    assert "evaluation only" in command("sample", succeeds=False).stderr


def test_repro_restores_no_damaged_file(project, settings):
    good = contents(build("sample", **settings))
    dvc("repro", "sample")
    damage(project / "out/sample/input_ids.npy")  # a hard link into the cache
    shutil.rmtree(project / "out")
    assert computed(dvc("repro", "sample")) == ["sample"]
    assert contents(project / "out/sample") == good


def test_a_clone_gets_everything_through_dvc_push_and_pull(project, settings, remote):
    build("report", **settings)
    dvc("repro")
    dvc("push", "--run-cache")
    commit()
    clone = project.with_name("clone")
    shell("git", "clone", "--quiet", project, clone)
    dvc("pull", "--run-cache", cwd=clone)
    assert computed(dvc("repro", cwd=clone)) == []
    assert ran(command("evaluate", cwd=clone).stderr) == []
    assert contents(clone / "out/report") == contents(project / "out/report")
