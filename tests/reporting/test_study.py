"""What a report shows of several candidates against one reference."""

import csv
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from stages.messages import UserError
from stages.reporting.charts.size import best_at_each_size
from stages.reporting.neighbours import difference, flips
from stages.reporting.write import write_report
from tests.reporting.folders import evaluation


def candidate(root, name, loss, size, tags=None, **settings):
    return replace(evaluation(root, name, loss, reference="original", **settings), size_bytes=size, tags=tags or {})


def test_the_reference_s_table_comes_first_and_each_chart_is_a_file(tmp_path):
    figures = [
        candidate(tmp_path, f"w{bits}", 2 + 1 / bits, bits * 10**6, seqlen=n) for bits in (16, 4) for n in (16, 32)
    ]
    (tmp_path / "out/figures").mkdir(parents=True)
    (tmp_path / "out/figures/mine.pdf").touch()
    lines = write_report(figures, [], tmp_path / "out").splitlines()
    header = ["model", "size", "perplexity", "perplexity ratio", "KL divergence", "top-1 agreement", "tokens scored"]
    assert re.split(r"  +", lines[2]) == header
    assert [line.split()[0] for line in lines[4:7]] == ["original", "w4", "w16"] and "4.00 MB" in lines[5]
    files = {path.name: path.read_bytes() for path in (tmp_path / "out/figures").glob("*-*")}
    kinds = {name.partition("-wikitext2")[0] for name in files}
    assert kinds == {"kl-by-size", "kl-by-position", "kl-by-seqlen", "intervals"}
    assert all(files[name[:-3] + "pdf"].startswith(b"%PDF") for name in files)
    assert b">w16<" in files["kl-by-size-wikitext2.svg"]
    write_report([], [], tmp_path / "out")
    assert [path.name for path in (tmp_path / "out/figures").glob("[!.]*")] == ["mine.pdf"]


def test_the_best_at_each_size_is_beaten_by_none_as_small():
    assert best_at_each_size(np.array([2, 1, 2, 3, 4]), np.array([0.5, 0.9, 0.4, 0.6, 0.1])) == [1, 2, 4]


@pytest.mark.usefixtures("no_charts")
class TestTables:
    def test_neighbours_differ_only_if_their_paired_interval_says_so(self, tmp_path):
        a, b, c = (evaluation(tmp_path, name, loss) for name, loss in (("a", 3), ("b", 3.01), ("c", 3.02)))
        np.save(c.folder / "nll.npy", c.array("nll") + np.repeat([0.1, -0.1, 0.1, -0.1], 31))
        assert difference(b, c, "nll").margin == pytest.approx(3.182446 * np.std([0.1, -0.1] * 2, ddof=1) / 2, rel=1e-4)
        rows = [re.split("  +", line)[:3] for line in write_report([c, a, b], [], tmp_path / "out").splitlines()[-2:]]
        assert rows == [["a", "b", "yes, in perplexity"], ["b", "c", "not clearly"]]

    def test_answers_that_flip_are_counted_both_ways(self, tmp_path):
        a, b = (evaluation(tmp_path, name, protocol="lambada", passage="harness", accuracy="accuracy") for name in "ab")
        np.save(b.folder / "correct.npy", np.repeat([True, False, False, True], 31))
        assert flips(a, b) == 0.5 and "50.00%" in write_report([a, b], [], tmp_path / "out").splitlines()[-1]

    def test_models_that_no_tag_tells_apart_are_not_averaged_together(self, tmp_path):
        names = ("gptq-s0", "gptq-s1", "awq-s0", "awq-s1")
        figures = [candidate(tmp_path, name, 3 + n, 1, {"seed": int(name[-1])}) for n, name in enumerate(names)]
        write_report(figures, [], tmp_path / "out", "seed")
        rows = list(csv.reader((tmp_path / "out/table.csv").read_text("utf-8").splitlines()))[1:]
        assert {row[0]: float(row[1]) for row in rows} == pytest.approx(
            {"awq-s*": np.exp([5, 6]).mean(), "gptq-s*": np.exp([3, 4]).mean()}
        )

    def test_a_seed_that_occurs_twice_in_a_group_is_refused(self, tmp_path):
        figures = [replace(candidate(tmp_path, "a", loss, 1, {"seed": 0}), is_named=True) for loss in (3, 4)]
        with pytest.raises(UserError, match="same tags"):
            write_report(figures, [], tmp_path / "out", "seed")

    def test_names_and_tags_stay_text(self, tmp_path):
        write_report([candidate(tmp_path, "=a|b", 3, 1, {"=t": "@x", "seed": 0})], [], tmp_path / "out", "seed")
        (row,) = csv.DictReader((tmp_path / "out/results.csv").read_text("utf-8").splitlines())
        assert (row["name"], row["tags.=t"]) == ("'=a|b", "'@x")

    @pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
    @pytest.mark.parametrize("package, long", [("booktabs,graphicx", "a very long name " * 4), ("array", "")])
    def test_the_latex_compiles_and_fits_a_page(self, tmp_path, package, long):
        write_report([candidate(tmp_path, name, 2.1, 10**8) for name in ("Q4_K_M & 5%", f"[w3]{long}")], [], tmp_path)
        source = rf"\documentclass{{article}}\usepackage{{{package}}}\begin{{document}}\input{{table}}\end{{document}}"
        (tmp_path / "paper.tex").write_text(source)
        done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout
