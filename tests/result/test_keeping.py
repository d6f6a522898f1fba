"""No result is lost or mixed with another: labels, removal, damage, sharing and DVC's garbage collection."""

import random
import shutil
from pathlib import Path

import pytest
import torch

import stages
from stages.reporting import explanations
from stages.reporting.study import Study
from stages.windows import protocols
from tests.models.plain import evaluate
from tests.projects import command, damage, perplexities, prose, ran, run_here, shell, words_of
from tests.reporting.folders import plain
from tests.result.test_results import in_memory
from tests.scoring.tiny import tiny

pytestmark = [pytest.mark.usefixtures("work"), pytest.mark.usefixtures("no_charts")]


def names(**filters):
    return [result.name for result in stages.results(**filters)]


def test_weights_from_before_and_after_a_fix_are_two_rows():
    Path("second.txt").write_text(prose(300, 5))
    before = [in_memory(1, "ours", dataset={"path": path}).perplexity for path in ("corpus", "second.txt")]
    after = in_memory(2, "ours").perplexity
    for report in (run_here("report"), stages.write_report(stages.results(superseded=True), "report").parent):
        rows = {name.partition(",")[0]: list(row.values()) for name, row in perplexities(report).items()}
        assert rows == {"ours": [after], "ours (earlier": before[1:], "ours (superseded": before[:1]}


def test_weights_that_come_back_are_the_newest_though_an_older_result_fills_their_row():
    first = in_memory(1, "ours", reference="llama").perplexity
    in_memory(2, "ours")
    in_memory(1, "ours")
    assert stages.table(stages.results(superseded=True)).loc["ours", ("corpus", "perplexity")] == first


def test_one_name_with_other_tags_or_another_reference_replaces_nothing(capsys):
    seeds = [in_memory(seed, "ours", tags={"seed": seed}).perplexity for seed in range(3)]
    assert stages.table(stages.results(), over="seed").loc["ours", ("corpus", "perplexity")] == pytest.approx(
        sum(seeds) / 3
    )
    in_memory(5, "ours", tags={"seed": 0}, reference="llama")
    assert len(stages.results()) == 4 and "replaces" not in capsys.readouterr().err
    in_memory(6, "ours", tags={"seed": 1})
    assert len(stages.results()) == 4 and "replaces an earlier result named ours" in capsys.readouterr().err


def test_two_folders_that_are_typed_alike_both_stand(monkeypatch):
    corpus, llama = Path("corpus").absolute(), Path("llama").absolute()
    for seed, parent in enumerate((llama.parent / "a", llama.parent / "b")):
        shutil.copytree(llama, parent / "out")
        tiny(seed=seed, vocab_size=320).save_pretrained(parent / "out")
        monkeypatch.chdir(parent)
        evaluate("out", dataset=corpus)
    assert list(stages.table(stages.results()).index) == ["out (a/out)", "out (b/out)"]


def test_removing_the_newest_does_not_bring_back_the_one_that_it_replaced():
    old, new = in_memory(1, "w4"), in_memory(2, "w4")
    assert list(perplexities(stages.write_report([old, *stages.results()], "report").parent))[1].startswith(
        f"w4 (superseded, {old.weights[:8]}"
    )
    new.remove()
    assert names() == [] and names(removed=True) == ["w4"]
    stages.results(removed=True)[0].restore()
    assert [one.perplexity for one in stages.results()] == [new.perplexity]


@pytest.mark.parametrize("harm", [damage, Path.unlink])
@pytest.mark.parametrize("part", ["files", "log"])
def test_a_damaged_result_is_named_and_is_not_replaced_by_an_older_one(harm, part, enter):
    results = enter("mine") / ".dvc/cache/results"
    old, new = in_memory(1, "w4"), in_memory(2, "w4")
    run_here("cache", "push")
    harm(new.path("nll.npy") if part == "files" else next(results.glob(f"log/{new.id}.*")))
    assert "damaged" in (said := command("cache", "verify", succeeds=False).stderr) or "is missing" in said
    if (part, harm) == ("log", damage):
        assert "is damaged" in command("results", succeeds=False).stderr
    else:
        assert all(one.perplexity != old.perplexity for one in stages.results())
    command("cache", "pull"), command("cache", "verify")
    assert [one.nll.tolist() for one in stages.results()] == [new.nll.tolist()]


def test_labels_change_without_scoring_and_survive_a_rerun(capsys, monkeypatch):
    result = evaluate("llama", name="w4", tags={"bits": 4, "seed": 0}, size_bytes=5000)
    capsys.readouterr()
    result.relabel(name="Ours", tags={"seed": None, "lr": 1e-5})
    run_here("results", "rename", "Ours", "--tag", "method=rtn")
    assert ran(capsys.readouterr().err) == []
    softmax = torch.Tensor.log_
    monkeypatch.setattr(torch.Tensor, "log_", lambda values: softmax(values).mul_(1 + 1e-6))  # other last bits
    monkeypatch.setattr(torch.nn.functional, "silu", lambda x, **_: x * x.sigmoid() * (1 + 1e-6))
    again = evaluate("llama", name="w4", force=True)
    (kept,) = stages.results()
    assert again.perplexity != result.perplexity and kept.perplexity == again.perplexity
    assert (kept.name, kept.tags, kept.size_bytes) == ("Ours", {"bits": 4, "lr": 1e-5, "method": "rtn"}, 5000)


def test_a_result_is_found_as_a_report_prints_it_and_mistakes_are_errors():
    result = in_memory(1, "w4", tags={"lr": 1e-5})
    for condition in (f"weights={result.weights[:8]}", "tags.lr=1e-5", "tags.lr=0.00001"):
        assert list(perplexities(run_here("report", "--where", condition))) == ["w4"]
    with pytest.raises(stages.UserError, match="Did you mean tags.lr"):
        stages.results(tags={"rl": 1e-5})
    with pytest.raises(AttributeError):
        result.name = "x"
    for labels in ({"name": ""}, {"tags": {"a": [1]}}, {"size_bytes": 0}):
        with pytest.raises(stages.UserError):
            result.relabel(**labels)


def test_any_listed_result_can_be_removed_and_any_other_can_be_kept_by_naming_it():
    evaluate("llama", reference=tiny(vocab_size=320)).remove()
    unnamed = in_memory(1, None)
    assert names() == []
    unnamed.relabel(name="late")
    assert names() == ["late"]


def test_a_pull_names_what_a_colleague_removed_and_restore_undoes_it(enter, capsys):
    enter("mine"), in_memory(1, "w4"), in_memory(2, "w3"), run_here("cache", "push")
    enter("theirs"), capsys.readouterr(), run_here("cache", "pull")
    assert "Added 2 results" in capsys.readouterr().err
    run_here("cache", "remove", "w4"), run_here("cache", "push")
    enter("mine"), capsys.readouterr(), run_here("cache", "pull")
    said = capsys.readouterr().err
    assert "Removed 1 result" in said and "w4" in said and "restore" in said and names() == ["w3"]
    run_here("results", "restore", "w4")
    assert names() == ["w4", "w3"]


def test_a_pull_from_a_mistyped_remote_is_an_error(enter):
    enter("mine")
    with pytest.raises(SystemExit, match="remote"):
        run_here("cache", "pull")


def test_a_leak_is_in_every_format_and_outlasts_the_sample():
    evaluate("llama")
    stages.calibration({"path": "corpus", "split": "test"}, "llama", 64, 32)
    run_here("cache", "clean", "--older-than", "0", "--scores")
    for report in (run_here("report"), stages.write_report(stages.results(), "report").parent):
        assert all("13-grams" in plain(path.read_text("utf-8")) for path in report.glob("*.*"))
    assert "13-grams" in stages.table(stages.results()).attrs["notes"][0]


def test_a_mixture_says_that_one_file_serves_for_both_roles():
    Path("one.txt").write_text(prose(900, 3)), Path("two.txt").write_text(prose(900, 4))
    mixture = {"name": "mixture", "sources": [{"path": "one.txt"}, {"path": "two.txt"}]}
    stages.calibration(mixture, "llama", 2, 16)
    with pytest.warns(stages.messages.DataWarning):
        notes = " ".join(evaluate("llama", dataset=mixture).notes)
    assert "one.txt serves both" in notes and "two.txt serves both" in notes


def test_each_command_of_a_report_gives_its_number(tmp_path, monkeypatch):
    shutil.copytree("llama", "original")
    tiny(seed=1, vocab_size=320).save_pretrained("original")
    evaluate("llama", reference="original", reference_dtype="bfloat16", protocol="sliding", limit=3, name="ours")
    rows = Study.of(stages.results()).rows
    cells = [(scores.command, scores.metrics) for row in rows for scores in row.cells.values()]
    page = plain((run_here("report") / "report.html").read_text("utf-8"))
    monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path / "elsewhere"))
    assert [row.label for row in rows] == ["original", "ours"]
    for line, metrics in cells:
        run_here("evaluate", *words_of(line))
        assert line in page and stages.results()[-1].perplexity == pytest.approx(metrics["perplexity"], rel=1e-6)


def test_sparsity_is_the_share_of_zeros_in_the_linear_layers():
    model = tiny(vocab_size=320)
    for name, weight in model.named_parameters():
        weight.data[: len(weight) // 4] *= "proj" not in name
    model.save_pretrained("llama")
    model.lm_head.weight.data[:9] = 0
    assert evaluate(model, "llama").sparsity == evaluate("llama").sparsity == 0.25


def test_every_setting_of_a_definition_and_every_kind_of_window_is_explained():
    keys = set(evaluate("llama").definition.settings)
    assert keys - set(explanations.SETTINGS) == set()
    assert set(protocols.WINDOWS) == set(explanations.WINDOWS)


@pytest.mark.parametrize("seed", range(2))
def test_two_homes_lose_nothing_and_mix_nothing(seed, enter):
    """Whatever was scored in a home or pulled into it is there and whole, and is removed only if a user removed it."""
    rng, models = random.Random(seed), [tiny(seed=number, vocab_size=320) for number in range(3)]
    held = {"mine": set(), "theirs": set(), "remote": set()}
    losses, removed = {}, set()

    def everything():
        return stages.results(superseded=True) + stages.results(removed=True)

    actions = [*["score"] * 10, *["relabel", "remove", "restore", "push", "pull"] * 3, "gc", "gc --cloud", "clean"]
    for action in ["score", "push", *rng.sample(actions, len(actions))]:
        root = enter(home := rng.choice(["mine", "theirs"]))
        if action == "score":
            labels = {"name": rng.choice("ab"), "tags": rng.choice([{}, {"seed": 0}]), "seqlen": rng.choice([16, 32])}
            result = evaluate(rng.choice(models), "llama", **labels)
            losses[result.id] = result.nll.tolist()
            held[home].add(result.id)
        elif action in ("push", "pull"):
            run_here("cache", action)
            sent = {one.id for one in stages.results(superseded=True)}
            held["remote" if action == "push" else home] |= sent if action == "push" else held["remote"]
        elif action == "clean":
            run_here("cache", "clean", "--older-than", "0", "--scores")
        elif action.startswith("gc"):
            shell("dvc", *action.split(), "--workspace", "--force", cwd=root)
        elif choices := stages.results(removed=action == "restore"):
            result = rng.choice(choices)
            result.relabel(rng.choice("abc")) if action == "relabel" else getattr(result, action)()
            removed |= {result.id} if action == "remove" else set()
        assert {one.id: one.nll.tolist() for one in everything()} == {one: losses[one] for one in held[home]}
        assert {one.id for one in stages.results(removed=True)} <= removed
        rows = Study.of(stages.results(superseded=True)).rows
        assert all(len({one.weights for one in row.results}) == 1 for row in rows)
        assert len({row.label for row in rows}) == len(rows)
    states = []
    for home, action in (("mine", "push"), ("theirs", "push"), ("mine", "pull"), ("theirs", "pull"), ("new", "pull")):
        enter(home)
        for result in stages.results(removed=True) if action == "push" else ():  # or it would never be sent
            result.restore()
        run_here("cache", action)
        states.append([(one.id, one.name, one.tags, one.removed, one.superseded) for one in everything()])
    assert states[2] == states[3] == states[4] and {one[0] for one in states[4]} == losses.keys()
