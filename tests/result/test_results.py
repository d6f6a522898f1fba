"""Named results: kept, shared, superseded, removed and checked."""

import copy
import csv
import gc
import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import stages
from stages.cli.init import init
from tests.models.plain import evaluate
from tests.projects import command, prose, ran, run_here, shell, words_of
from tests.scoring.tiny import tiny

pytestmark = [pytest.mark.usefixtures("work"), pytest.mark.usefixtures("no_charts")]
WORDS = ["model=llama", "dataset.path=corpus", "seqlen=32"]


def in_memory(seed, name, **settings):
    return evaluate(tiny(seed=seed, vocab_size=320), "llama", name=name, **settings)


def sheet(report):
    with (report / "results.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_named_result_in_memory_is_there_in_a_later_process():
    first = in_memory(1, "w4-s0", tags={"bits": 4, "method": "rtn"}, size_bytes=5000, reference="llama")
    in_memory(2, "w3-s0", tags={"bits": 3})
    in_memory(3, None, tags={"bits": 4})
    script = "import json, stages; print(json.dumps([one.to_dict() for one in stages.results(tags={'bits': 4})]))"
    (found,) = json.loads(shell(sys.executable, "-c", script).stdout)
    assert found == first.to_dict() and not any(isinstance(value, dict | list) for value in found.values())
    assert (found["name"], found["tags.bits"], found["size_bytes"], found["in_memory"]) == ("w4-s0", 4, 5000, True)
    assert found["bits_per_weight"] == 8 * 5000 / first.parameters
    assert [one.name for one in stages.results(dataset="corpus")] == ["w4-s0", "w3-s0"]
    assert stages.results(name="w5") == stages.results(seqlen=16) == []
    with pytest.raises(stages.UserError, match="Did you mean tags.bits"):
        stages.results(bits=4)


def test_a_named_result_on_text_in_memory_is_kept_too():
    result = in_memory(1, "mine", dataset=[prose(100)])
    assert [one.perplexity for one in stages.results()] == [result.perplexity]


def test_labels_rerun_nothing_and_are_part_of_the_command(capsys):
    first = evaluate("llama", name="a b", tags={"bits": 4, "id": "007", "text": "4", "lr": 1e-5, "on": True})
    capsys.readouterr()
    assert evaluate("llama", name="other", size_bytes=7).folder == first.folder and not ran(capsys.readouterr().err)
    run_here("cache", "remove", "a b")
    run_here("evaluate", *words_of(first.command))
    assert stages.results(name="a b")[0].tags == first.tags


def test_for_one_name_and_definition_the_newest_stands():
    old, elsewhere = in_memory(1, "w4"), in_memory(1, "w4", seqlen=16)
    new = in_memory(2, "w4")
    assert [one.perplexity for one in stages.results()] == [elsewhere.perplexity, new.perplexity]
    assert [one.perplexity for one in stages.results(superseded=True) if one.superseded] == [old.perplexity]
    rows = (run_here("report") / "table.csv").read_text().splitlines()[1:]
    assert [row.partition(",")[0] for row in rows] == ["w4", '"w4 (earlier', '"w4 (superseded']
    assert all(str(one.perplexity) in row for one, row in zip((new, elsewhere, old), rows, strict=True))
    assert in_memory(1, "w4").perplexity == stages.results(seqlen=32)[0].perplexity == old.perplexity


def test_results_travel_with_a_push_and_a_removal_does_too(tmp_path, monkeypatch, capsys):
    def enter(home):
        if not (tmp_path / home).exists():
            init(tmp_path / home)
            (tmp_path / home / ".dvc/config").write_text(f"[core]\nremote = t\n['remote \"t\"']\nurl = {tmp_path}/r\n")
        monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path / home))

    enter("mine")
    kept, _ = in_memory(1, "w4", tags={"bits": 4}), evaluate("llama")
    run_here("cache", "push")
    enter("theirs")
    capsys.readouterr()
    evaluate("llama", pull=True)
    assert "Pulled score from the t remote" in capsys.readouterr().err
    run_here("cache", "pull")
    (pulled,) = stages.results(tags={"bits": 4})
    assert pulled.to_dict() == kept.to_dict()
    pulled.remove()
    run_here("cache", "pull")
    assert [one.name for one in stages.results()] == ["llama"]


def test_a_result_can_be_removed_or_computed_again(capsys):
    evaluate("llama"), evaluate("llama", seqlen=16)
    capsys.readouterr()
    evaluate("llama", force=True), run_here("evaluate", "--force", *WORDS)
    assert ran(capsys.readouterr().err) == ["score", "evaluate"] * 2 and len(stages.results(superseded=True)) == 2
    run_here("cache", "remove", "llama", "--where", "seqlen=32")
    assert [one.settings["seqlen"] for one in stages.results()] == [16]
    evaluate("llama")
    assert ran(capsys.readouterr().err) == [] and len(stages.results()) == 2
    with pytest.raises(SystemExit, match="No result has name=nothing"):
        run_here("cache", "remove", "nothing")


@pytest.mark.parametrize("name", [None, "kept"])
def test_a_pickled_result_is_whole_without_its_folder(name, tmp_path):
    result = in_memory(1, name, tags={"bits": 4})
    pickled, expected, nll, twin = pickle.dumps(result), result.to_dict(), result.nll, copy.deepcopy(result)
    del result
    gc.collect()
    assert_array_equal(twin.nll, nll)
    shutil.rmtree(tmp_path / "home")
    restored = pickle.loads(pickled)
    assert restored.to_dict() == expected and stages.write_report([restored], "report").exists()
    assert_array_equal(restored.nll, nll)


def test_a_report_keeps_the_order_given_and_takes_several_results_under_a_name():
    models = {"z": [in_memory(1, None), in_memory(1, None, seqlen=16)], "a": evaluate(Path("llama").absolute())}
    rows = stages.write_report(models, "report").with_name("table.csv").read_text().splitlines()[1:]
    assert [row.partition(",")[0] for row in rows] == ["z", "a"]
    stages.write_report(models["a"], "report")
    assert [row["name"] for row in sheet(Path("report"))] == ["llama"]
    assert str(Path.cwd()) not in Path("report/model_card.md").read_text()


def test_the_report_filters_averages_and_writes_where_it_is_told():
    results = {
        (bits, seed): in_memory(
            bits + 10 * seed, f"w{bits}-s{seed}", tags={"bits": bits, "seed": seed}, reference="llama"
        )
        for bits in (3, 4)
        for seed in (0, 1)
    }
    found = stages.results(name=["w3-s0", "w4-s0", "w4-s1"], tags={"bits": range(4, 9)})
    assert [result.name for result in found] == ["w4-s0", "w4-s1"]
    with pytest.raises(stages.UserError, match="one tag"):
        stages.write_report(found, "report", over=["bits", "seed"])
    out = run_here("report", "--where", "tags.bits=4", "--over", "seed", "--out", "four")
    assert out == Path("four").absolute() and [row["name"] for row in sheet(out)] == ["w4-s0", "w4-s1"]
    one, other = (results[4, seed].kl_divergence for seed in (0, 1))
    assert f"{(one + other) / 2:#.4g} ± {abs(one - other) / 2**0.5:.2g}" in (out / "table.txt").read_text("utf-8")
    for flags, message in [
        ("--over colour", "No result has the tag"),
        ("--where tags.bits=5", "No result has tags.bits=5"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_here("report", *flags.split())


def test_json_lines_and_bounds_for_ci(capsys):
    run_here("evaluate", "--json", "-m", *WORDS, "tags.seed=0,1", "--require", "perplexity>1")
    first, folder, second, _ = capsys.readouterr().out.splitlines()
    assert [json.loads(line)["tags.seed"] for line in (first, second)] == [0, 1] and Path(folder).is_dir()
    bounds = ["--require", "perplexity<=1", "--require", "loss >= 0", "--require", "kl_divergence<1"]
    done = command("evaluate", *WORDS, *bounds, succeeds=False)
    assert done.returncode == 3 and done.stderr.count("is not met") == 2 and "no such metric" in done.stderr
    for bound in ("perplexity=1", "perplexty<1", "perplexity<nan"):
        with pytest.raises(SystemExit, match="--require"):
            run_here("evaluate", *WORDS, "--require", bound)
