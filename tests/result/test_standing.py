"""Which results stand: one answer in the listing, the API and the report, whatever the homes' clocks say."""

import dataclasses
import random
import time
from pathlib import Path

import pytest

import stages
from stages.reporting.study import Study
from tests.projects import perplexities, run_here
from tests.result.test_results import in_memory

pytestmark = [pytest.mark.usefixtures("work"), pytest.mark.usefixtures("no_charts")]


@pytest.fixture
def visit(enter, monkeypatch):
    """Like `enter`. The clock of `theirs` is ten minutes ahead."""

    def visit(name, *actions):
        enter(name)
        ahead = 600 * (name == "theirs")
        clock = type(
            "Clock", (), {"time": lambda: time.time() + ahead, "time_ns": lambda: time.time_ns() + ahead * 10**9}
        )
        for module in ("standing", "store"):
            monkeypatch.setattr(f"stages.result.{module}.time", clock)
        for action in actions:
            run_here("cache", action)

    return visit


def sync(visit):
    visit("mine", "push"), visit("theirs", "push", "pull"), visit("mine", "pull")


def standing(capsys):
    """The weights that stand, once the listing and the report are seen to agree with the API."""
    results = stages.results()
    capsys.readouterr()
    run_here("results")
    listed = [line for line in capsys.readouterr().out.splitlines() if " corpus " in line and "superseded" not in line]
    rows = [row for row in Study.of(stages.results(superseded=True)).rows if "superseded" not in row.label]
    assert len(listed) == len(results) and all(
        one.weights[:8] in line for one, line in zip(results, listed, strict=True)
    )
    assert {(one.name, one.weights) for row in rows for one in row.results} == {
        (one.name, one.weights) for one in results
    }
    return [result.weights for result in results]


def test_a_result_replaces_a_colleague_s_whose_clock_is_ahead(visit, capsys):
    visit("theirs"), in_memory(1, "w4"), visit("theirs", "push"), visit("mine", "pull")
    mine = in_memory(2, "w4")
    sync(visit)
    for home in ("mine", "theirs"):
        visit(home)
        assert standing(capsys) == [mine.weights]
        assert list(perplexities(run_here("report"))["w4"].values()) == [mine.perplexity]


def test_two_results_that_knew_nothing_of_each_other_both_stand_and_a_pull_says_so(visit, capsys):
    visit("theirs"), in_memory(1, "w4"), visit("mine"), in_memory(2, "w4"), sync(visit)
    assert capsys.readouterr().err.count("both results stand") == 2
    weights = standing(capsys)
    assert (
        sorted(perplexities(run_here("report"))) == sorted(f"w4 ({one[:8]})" for one in weights) and len(weights) == 2
    )
    chosen = in_memory(1, "w4")
    assert standing(capsys) == [chosen.weights]


def test_after_its_successor_is_removed_a_result_is_superseded_everywhere(capsys):
    old = in_memory(1, "w4")
    in_memory(2, "w4").remove()
    assert standing(capsys) == []
    assert list(perplexities(run_here("report"))) == [f"w4 (superseded, {old.weights[:8]})"]


def test_a_rename_onto_a_name_in_use_is_said_and_can_be_undone(capsys):
    first, second = in_memory(1, "new"), in_memory(2, "w4")
    run_here("results", "rename", "new", "w4")
    assert "replaces an earlier result named w4" in capsys.readouterr().err and standing(capsys) == [first.weights]
    first.relabel("new")
    assert sorted(standing(capsys)) == sorted([first.weights, second.weights])


def test_labels_that_two_homes_change_at_once_are_merged_or_named(visit, capsys):
    visit("mine"), in_memory(1, "w4"), sync(visit)
    for home, tags in (("mine", {"bits": 4}), ("theirs", {"method": "rtn"})):
        visit(home), stages.results()[0].relabel(f"of {home}", tags)
    sync(visit)
    assert capsys.readouterr().err.count("name is of theirs, and not of mine") == 2
    for home in ("mine", "theirs"):
        visit(home)
        assert [(one.name, one.tags) for one in stages.results()] == [("of theirs", {"bits": 4, "method": "rtn"})]


@pytest.mark.parametrize("seed", range(3))
def test_after_any_changes_and_a_sync_both_homes_agree_and_no_change_is_lost(seed, visit, capsys):
    rng, tags, names, said = random.Random(seed), {}, {}, ""
    visit("mine"), in_memory(0, "a"), sync(visit)
    for number, action in enumerate(rng.choices(["score", "tag", "rename", "sync"], [3, 2, 2, 1], k=30)):
        visit(home := rng.choice(["mine", "theirs"]))
        chosen = rng.choice(stages.results(superseded=True))
        if action == "score":
            assert in_memory(rng.randrange(3), rng.choice("ab")).id in [one.id for one in stages.results()]
        elif action == "tag":
            tags.setdefault(chosen.relabel(tags={f"t{number}": 1}).id, set()).add(f"t{number}")
        elif action == "rename" and chosen.name != (name := rng.choice("abc")):
            names[chosen.relabel(name).id, home] = name
        else:
            sync(visit)
            said, names = said + capsys.readouterr().err, {}
        said += capsys.readouterr().err
        standing(capsys)
    sync(visit)
    said += capsys.readouterr().err
    states = []
    for home in ("mine", "theirs", "new"):
        visit(home, "pull"), standing(capsys)
        states.append({one.id: (one.name, one.tags, one.superseded) for one in stages.results(superseded=True)})
    assert states[0] == states[1] == states[2]
    assert all(states[0][key][1].keys() >= wanted for key, wanted in tags.items())
    assert all(states[0][key][0] == name or f"and not {name}." in said for (key, _), name in names.items())
    assert {one[0] for one in states[0].values()} == {one[0] for one in states[0].values() if not one[2]}


def test_a_result_is_frozen_and_a_stray_file_in_the_log_is_passed_over(enter):
    log = enter("mine") / ".dvc/cache/results/log"
    result = in_memory(1, "w4")
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.measured = {}
    Path(log, "Thumbs.db").write_bytes(b"\xd0\xcf")
    run_here("cache", "verify"), run_here("cache", "push")
    assert [one.id for one in stages.results()] == [result.id]
