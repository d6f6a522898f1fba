import csv
import math
import subprocess
import sys

import pytest

from stages.reporting.write import write_report
from tests.projects import contents
from tests.reporting.folders import evaluation

FILES = ["model_card.md", "report.html", "results.csv", "table.csv", "table.md", "table.tex", "table.txt"]


def report(root, *figures):
    """The terminal's text, and each file's."""
    summary = write_report(list(figures), [], root / "out")
    return summary, {path.name: path.read_text("utf-8") for path in sorted((root / "out").glob("*.*"))}


def lines_of(summary, title="Models by datasets"):
    """The rows of the table with this title."""
    blocks = summary.split("\n\n")
    lines = blocks[1 + [block.startswith(title) for block in blocks].index(True)].splitlines()
    return lines[1 + [line.startswith("--") for line in lines].index(True) :]


def sheet(files):
    return {row["model"]: row for row in csv.DictReader(files["table.csv"].splitlines())}


def test_the_same_results_give_the_same_bytes_in_any_order_folder_or_style(tmp_path):
    import matplotlib

    def figures():
        return [evaluation(tmp_path, "a"), evaluation(tmp_path, "b", 4, reference="a")]

    first, charts = report(tmp_path, *figures()), contents(tmp_path / "out/figures")
    with matplotlib.rc_context({"font.size": 30, "text.usetex": True}):
        assert report(tmp_path, *reversed(figures())) == first and contents(tmp_path / "out/figures") == charts
        assert matplotlib.rcParams["font.size"] == 30
    assert not any(str(tmp_path) in text for text in first[1].values())


def test_importing_the_report_loads_nothing_heavy():
    code = "import sys, stages.reporting.write; print({'matplotlib', 'jinja2', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.usefixtures("no_charts")
class TestTables:
    def test_models_by_datasets_with_intervals_and_commands(self, tmp_path):
        figures = [evaluation(tmp_path, "a"), evaluation(tmp_path, "b", 4), evaluation(tmp_path, "b", 2, dataset="ptb")]
        summary, files = report(tmp_path, *figures)
        assert list(files) == FILES and "Warning" not in summary
        assert [" ".join(line.split()) for line in lines_of(summary)] == [
            "a - 20.09 [12.02, 33.57]",
            "b 7.39 [4.42, 12.35] 54.60 [32.67, 91.25]",
        ]
        assert r"| a | - | 20.09 \[12.02, 33.57\] |" in files["table.md"]
        assert r"a & - & 20.09$^{+\textrm{13.48}}_{-\textrm{8.07}}$ \\" in files["table.tex"]
        assert float(sheet(files)["b"]["ptb, gptq, seqlen=32, perplexity"]) == pytest.approx(math.exp(2), rel=1e-12)
        assert sheet(files)["a"]["ptb, gptq, seqlen=32, perplexity"] == ""
        assert all(figure.command in text for figure in figures for text in list(files.values())[1:])

    @pytest.mark.parametrize(
        ("key", "value", "shown"),
        [
            ("seqlen", 8, "seqlen=8"),
            ("limit", 2, "limit=2"),
            ("separator", " ", 'separator=" "'),
            ("text", "5678", "text=5678"),
            ("eval_windows", 2, "eval_windows=2"),
            ("bos", "window", "bos=window"),
        ],
    )
    def test_a_differing_setting_gets_its_own_column_and_is_named(self, tmp_path, key, value, shown):
        _, files = report(tmp_path, evaluation(tmp_path, "a"), evaluation(tmp_path, "b", **{key: value}))
        assert all(f"they differ in {key}." in files[name].replace("\\_", "_") for name in FILES if "csv" not in name)
        a, b = ({name for name, value in row.items() if value} - {"model"} for row in sheet(files).values())
        assert not a & b and all(shown in name for name in b)

    def test_labels_and_a_new_key_that_is_off_part_no_columns(self, tmp_path):
        renamed = {"dataset": "mine", "text": "1234", "protocol": "own", "budget": None, "shuffle": False}
        summary, files = report(tmp_path, evaluation(tmp_path, "a"), evaluation(tmp_path, "b", **renamed))
        assert "Warning" not in summary
        assert all(row["wikitext2 / mine, gptq / own, seqlen=32, perplexity"] for row in sheet(files).values())

    def test_equal_settings_that_scored_other_tokens_share_no_column(self, tmp_path):
        summary, _ = report(tmp_path, evaluation(tmp_path, "a"), evaluation(tmp_path, "b", windows=2))
        assert "they differ in scored_tokens" in summary and "scored_tokens=62:" in summary

    def test_another_version_of_the_scorer_is_marked_unless_it_repeats_a_figure(self, tmp_path):
        old = evaluation(tmp_path, "a", scorer="1", recency=0)
        summary, files = report(tmp_path, old, evaluation(tmp_path, "a", scorer="2", recency=1))
        assert list(sheet(files)) == ["a"] and "scorer" not in summary
        summary, files = report(tmp_path, old, evaluation(tmp_path, "a", 4, scorer="2", recency=1))
        assert list(sheet(files)) == ["a", "a (earlier run 1)"] and "differ in scorer" in summary
        assert sheet(files)["a"]["wikitext2, gptq, seqlen=32, perplexity: notes"] == "scorer=2"

    def test_mixed_tokenizers_are_marked_and_get_bits_per_byte(self, tmp_path):
        summary, files = report(tmp_path, evaluation(tmp_path, "a"), evaluation(tmp_path, "b", tokenizer="bbbb"))
        assert all(
            "tokenizer=aaaa" in files[name] and "tokenizer=bbbb" in files[name]
            for name in FILES
            if name != "results.csv"
        )
        assert "differ in tokenizer" in summary
        bits = sheet(files)["b"]["wikitext2, gptq, seqlen=32, bits per byte"]
        assert float(bits) == pytest.approx(3 / 4 / math.log(2))

    def test_no_result_hides_another_under_the_same_name(self, tmp_path):
        _, files = report(tmp_path, evaluation(tmp_path, "a"), evaluation(tmp_path, "a", dtype="float16"))
        assert list(sheet(files)) == ["a (dtype=float16)", "a (dtype=float32)"]
        _, files = report(tmp_path, evaluation(tmp_path, "a"), evaluation(tmp_path, "a", 4))
        assert list(sheet(files)) == ["a", "a #2"]

    def test_a_model_with_two_references_has_one_figure_and_two_comparisons(self, tmp_path):
        summary, files = report(tmp_path, *(evaluation(tmp_path, "a", reference=name) for name in (None, "r", "s")))
        assert list(sheet(files)) == ["a"] and "Warning" not in summary
        assert [line.split()[0] for line in lines_of(summary, "Against")] == ["r", "a", "s", "a"]

    def test_canonical_false_stands_beside_every_figure(self, tmp_path):
        summary, files = report(tmp_path, evaluation(tmp_path, "a", canonical=False, reference="r"))
        assert sum(line.count("canonical: false") for line in summary.splitlines() if line.startswith("a ")) == 1 + 4
        assert all("canonical: false" in files[name] for name in FILES if name != "results.csv")

    @pytest.mark.parametrize(("protocol", "metric"), [("lm_eval", "word perplexity"), ("lambada", "accuracy")])
    def test_a_protocol_leads_with_its_published_metric(self, tmp_path, protocol, metric):
        _, files = report(tmp_path, evaluation(tmp_path, protocol=protocol))
        assert list(sheet(files)["model"])[1] == f"wikitext2, {protocol}, seqlen=32, {metric}"

    def test_formulas_stay_text(self, tmp_path):
        names = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", 'a,"b"']
        _, files = report(tmp_path, *(evaluation(tmp_path, name, dataset="=2", command="=3") for name in names))
        assert set(sheet(files)) == {"'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", 'a,"b"'}
        assert sheet(files)["'+1"]["'=2, gptq, seqlen=32, perplexity: command"] == "'=3"

    def test_markup_and_control_characters_stay_text(self, tmp_path):
        name = "[x]*_|<b>&$%#{}\\--\n\x1b\udcff"
        summary, files = report(tmp_path, evaluation(tmp_path, name, command="echo '```\n\\end \udcff'"))
        assert r"--\n\x1b\udcff  20.09" in summary
        assert r"| \[x\]\*\_\|\<b\>\&\$%\#{}\\--\\n\\x1b\\udcff | 20.09" in files["table.md"]
        assert files["table.md"].endswith("``````sh\necho '```\n\\end \\udcff'\n``````\n")
        escaped = r"{[}x{]}{*}\_\textbar{}\textless{}b\textgreater{}\&\$\%\#\{\}\textbackslash{}-{}-\textbackslash{}n"
        assert f"\n{escaped}" in files["table.tex"] and "\n% \\end " in files["table.tex"]

    def test_a_limit_across_tokenizers_is_said_to_cover_different_text(self, tmp_path):
        for limit in (None, 4):
            summary, _ = report(tmp_path, *(evaluation(tmp_path, name, tokenizer=name, limit=limit) for name in "ab"))
            assert ("another place in the text" in summary) == bool(limit)

    def test_a_wide_table_is_folded_for_the_terminal(self, tmp_path):
        summary, _ = report(tmp_path, *(evaluation(tmp_path, "a", dataset=f"set{number}") for number in range(7)))
        assert [line.count("20.09") for line in summary.splitlines() if line.startswith("a ")] == [5, 2]
        assert max(map(len, summary.splitlines())) <= 120

    def test_wide_characters_keep_the_columns_aligned(self, tmp_path):
        summary, _ = report(tmp_path, evaluation(tmp_path, "abcdef"), evaluation(tmp_path, "模型"))
        assert [line.index("20.09") for line in lines_of(summary)] == [8, 6]


@pytest.mark.filterwarnings("error")
def test_overflow_and_a_single_window_are_reported(tmp_path):
    figures = [
        evaluation(tmp_path, "模型 $^$", 800),
        evaluation(tmp_path, "b", windows=1, dataset="wiki"),
        evaluation(tmp_path, "c", 30),
    ]
    summary, files = report(tmp_path, *figures)
    assert lines_of(summary)[0].split() == ["b", "20.09", "-"]
    assert "overflow" in summary and "1.07e+13" in summary
    assert sheet(files)["模型 $^$"]["wikitext2, gptq, seqlen=32, perplexity: notes"] == "overflow"


def test_an_empty_report_says_what_to_run(tmp_path):
    summary, files = report(tmp_path)
    assert list(files) == FILES
    assert "python -m stages.evaluate" in summary and "python -m stages.evaluate" in files["report.html"]
