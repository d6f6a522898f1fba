"""What a report shows of several models together: charts, paired tests, and means over a tag."""

import math
import re

import numpy as np
import pytest

import stages
from stages.reporting.charts.tradeoff import best_at_each_size
from stages.windows.plan import Plan
from tests.reporting.folders import candidate, evaluation, plain, written


def texts_in(path):
    return re.findall(r">([^<>]+)</text>", path.read_text("utf-8"))


def test_each_chart_is_a_file_that_names_its_text_its_models_and_its_reference(tmp_path):
    results = [
        candidate(tmp_path, f"w{bits}", 2 + 1 / bits, bits * 10**5, seqlen=n) for bits in (8, 4) for n in (16, 32)
    ]
    (figures := tmp_path / "out/figures").mkdir(parents=True)
    (figures / "mine.pdf").touch()
    written(tmp_path, *results)
    charts = list(figures.glob("*.svg"))
    kinds = {path.name.partition("-wikitext2")[0] for path in charts}
    assert kinds == {"kl-by-size", "kl-by-position", "kl-by-seqlen", "intervals"}
    for path in charts:
        assert all(
            word in " ".join(texts_in(path)).lower().replace("-", "") for word in ("wikitext2", "w8", "original")
        )
        assert path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    assert "original (reference)" in texts_in(figures / "kl-by-size-wikitext2.svg")
    assert (figures / "kl-by-size-wikitext2.png").read_bytes().startswith(b"\x89PNG")
    written(tmp_path)
    assert [path.name for path in figures.glob("[!.]*")] == ["mine.pdf"]


def test_a_chart_against_a_tag_has_a_line_for_each_series_and_nine_models_have_names(tmp_path):
    grid = [(method, level) for method in ("awq", "gptq", "rtn") for level in (2, 3, 4)]
    results = [candidate(tmp_path, f"{a}{b}", 2 + len(a) / b, tags={"method": a, "bits": b}) for a, b in grid]
    written(tmp_path, *results, metrics=["perplexity"], x="tags.bits", series="tags.method")
    texts = texts_in(tmp_path / "out/figures/perplexity-by-bits-wikitext2.svg")
    assert {"awq", "gptq", "rtn", "bits", "original (reference)"} <= set(texts)
    assert {one.name for one in results} <= set(texts_in(tmp_path / "out/figures/kl-by-position-wikitext2.svg"))
    with pytest.raises(stages.UserError, match="x may be: tags.bits, tags.method, size_bytes"):
        written(tmp_path, *results, x="tags.bit")


def test_the_best_at_each_size_is_beaten_by_none_as_small():
    assert best_at_each_size(np.array([2, 1, 2, 3, 4]), np.array([0.5, 0.9, 0.4, 0.6, 0.1])) == [1, 2, 4]


def noisy(root, name, loss, noise, **settings):
    """Each window's loss is off by its entry of `noise`."""
    return evaluation(root, name, windows=len(noise), arrays={"nll": loss + np.repeat(noise, 31)}, **settings)


def neighbours(root, *results):
    written(root, *results)
    lines = (root / "out/tables/neighbours-wikitext2.md").read_text().splitlines()[2:]
    return [plain(line).strip("| ").split(" | ") for line in lines if line.startswith("|")]


@pytest.mark.usefixtures("no_charts")
class TestComparisons:
    def test_two_results_are_compared_window_by_window(self, tmp_path):
        a, b = noisy(tmp_path, "a", 3, [0.1, -0.1, 1.1, 0.9]), noisy(tmp_path, "b", 2, [0, 0, 1, 1])
        found, margin = stages.compare(a, b), 3.182446 * np.std([0.1, -0.1] * 2, ddof=1) / 2
        ratios = [found[f"perplexity_ratio{end}"] for end in ("_low", "", "_high")]
        assert np.log(ratios) == pytest.approx([1 - margin, 1, 1 + margin], rel=1e-4)
        assert found.kl_difference is found.accuracy_difference is None
        assert stages.compare(b, a).perplexity_ratio == pytest.approx(1 / math.e)
        with pytest.raises(stages.UserError, match="not scored on the same tokens: they differ in seqlen"):
            stages.compare(a, evaluation(tmp_path, seqlen=8))

    def test_kl_is_compared_only_from_one_reference(self, tmp_path):
        a, b = candidate(tmp_path, "a", 3), candidate(tmp_path, "b", 2.25)
        assert stages.compare(a, b).kl_difference == pytest.approx(0.75)
        assert stages.compare(a, evaluation(tmp_path, "original", 2)).kl_difference == pytest.approx(1)
        assert stages.compare(a, candidate(tmp_path, "b", 2.25, reference="other")).kl_difference is None

    def test_neighbours_differ_only_if_their_paired_interval_says_so(self, tmp_path):
        a, b = noisy(tmp_path, "a", 3, [0, 0, 1, 1]), noisy(tmp_path, "b", 3.1, [0, 0.01, 1, 1])
        c = noisy(tmp_path, "c", 3.12, [0.1, -0.1, 1.1, 0.9])
        rows = [row[:3] for row in neighbours(tmp_path, c, a, b)]
        assert rows == [["a", "b", "yes, in perplexity"], ["b", "c", "not clearly"]]

    def test_the_windows_of_a_lone_document_are_paired(self, tmp_path):
        plan = Plan.of(np.arange(8) * 32, 32, group=0)
        pair = [candidate(tmp_path, name, loss, windows=8, plan=plan) for name, loss in (("a", 2.0018), ("b", 4.5))]
        assert stages.compare(*pair).kl_difference_high < 0 and "KL" in neighbours(tmp_path, *pair)[0][2]

    @pytest.mark.parametrize("windows", [1, 2])
    def test_windows_that_tie_give_no_interval(self, tmp_path, windows):
        a, b = (noisy(tmp_path, name, loss, [0] * windows) for name, loss in (("a", 3), ("b", 4)))
        assert "perplexity_low" not in a.metrics and stages.compare(a, b).perplexity_ratio_low is None
        assert neighbours(tmp_path, a, b)[0][2] == "too few windows"

    def test_answers_that_flip_are_counted_both_ways(self, tmp_path):
        lambada = {"protocol": "lambada", "passage": "harness", "accuracy": "accuracy"}
        b = evaluation(tmp_path, "b", arrays={"correct": np.repeat([True, False, False, True], 31)}, **lambada)
        a = evaluation(tmp_path, "a", **lambada)
        assert neighbours(tmp_path, a, b)[0][-1] == "50.00%" and stages.compare(a, b).accuracy_difference == 0


@pytest.mark.usefixtures("no_charts")
class TestMeans:
    def seeds(self, root, *names, **settings):
        return [candidate(root, name, 3 + n, tags={"seed": int(name[-1])}, **settings) for n, name in enumerate(names)]

    @pytest.mark.parametrize("names", [("w8-s0", "w8-s1", "w2-s0", "w2-s1"), ("w8-s0", "w8-s1", "w2-s2", "w2-s3")])
    def test_models_that_no_tag_tells_apart_are_not_averaged_together(self, tmp_path, names):
        frame = stages.table(self.seeds(tmp_path, *names), over="seed")["wikitext2"]
        assert frame["kl_divergence"].to_dict() == pytest.approx({"original": 0, "w8-s*": 1.5, "w2-s*": 3.5})
        assert frame.loc["w8-s*", "kl_divergence_sd"] == pytest.approx(0.5**0.5)

    def test_runs_in_other_dtypes_are_not_averaged_together(self, tmp_path):
        results = self.seeds(tmp_path, "w-s0", "w-s1") + self.seeds(tmp_path, "w-s2", "w-s3", dtype="float16")
        assert list(stages.table(results, over="seed").index)[1:] == ["w-s* (dtype=float32)", "w-s* (dtype=float16)"]

    def test_a_mean_that_lacks_a_seed_gives_its_count(self, tmp_path):
        results = self.seeds(tmp_path, "s0", "s1", "s2") + self.seeds(tmp_path, "s0", "s1", dataset="ptb")
        files = written(tmp_path, *results, metrics=["kl_divergence"], over="seed")
        assert "| s* | 3 | 2.000 ± 1 | 1.500 ± 0.71 (n=2) |" in plain(files["table.md"])

    def test_a_seed_that_occurs_twice_in_a_group_is_refused(self, tmp_path):
        results = [candidate(tmp_path, "a", loss, tags={"seed": 0}, is_named=True) for loss in (3, 4)]
        with pytest.raises(stages.UserError, match="same tags"):
            written(tmp_path, *results, over="seed")
