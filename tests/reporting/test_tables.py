"""The main table: its rows, its columns, its notes and its formats."""

import csv
import math
import re
import shutil
import subprocess
import sys

import pytest

import stages
from tests.projects import contents
from tests.reporting.folders import candidate, evaluation, plain, sheet, written

FILES = ["model_card.md", "report.html", "results.csv", "table.csv", "table.md", "table.tex", "table.txt"]
TABLES = [name for name in FILES if name != "results.csv"]


def grid(files):
    """The cells of table.md, with its headings."""
    lines = [line for line in files["table.md"].splitlines() if line.startswith("| ") and "| --- |" not in line]
    return [[plain(cell) for cell in line[2:-2].split(" | ")] for line in lines]


def said_once(files, note):
    return {name: plain(files[name]).count(note) for name in TABLES} == dict.fromkeys(TABLES, 1)


@pytest.fixture
def pruned(tmp_path):
    return [
        candidate(tmp_path, name, loss + shift, dataset=dataset)
        for name, loss in (("wanda", 2.5), ("sparsegpt", 2.25))
        for dataset, shift in (("wikitext2", 0), ("ptb", 1 if name == "sparsegpt" else 0))
    ]


def test_the_same_results_give_the_same_bytes_in_any_folder_or_style(tmp_path):
    import matplotlib

    def files():
        return written(tmp_path, evaluation(tmp_path, "a"), evaluation(tmp_path, "b", 4, reference="a"))

    first, charts = files(), contents(tmp_path / "out/figures")
    with matplotlib.rc_context({"font.size": 30, "text.usetex": True}):
        assert files() == first and contents(tmp_path / "out/figures") == charts
        assert matplotlib.rcParams["font.size"] == 30
    assert not any(str(tmp_path) in text for text in first.values())


def test_importing_the_report_loads_nothing_heavy():
    heavy = {"matplotlib", "jinja2", "torch", "pandas"}
    code = f"import sys, stages.reporting.write; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.usefixtures("no_charts")
class TestTables:
    def test_the_reference_comes_first_then_the_models_and_texts_as_asked_with_the_best_marked(self, tmp_path, pruned):
        files = written(tmp_path, *pruned)
        assert list(files) == FILES and grid(files) == [
            ["model", "size", "WikiText-2 perplexity", "WikiText-2 KL", "PTB perplexity", "PTB KL"],
            ["original", "4.00 MB", "7.39", "", "7.39", ""],
            ["wanda", "1.00 MB", "12.18", "0.5000", "**12.18**", "**0.5000**"],
            ["sparsegpt", "1.00 MB", "**9.49**", "**0.2500**", "25.79", "1.250"],
        ]
        assert r"sparsegpt & 1.00 MB & \textbf{9.49} & \textbf{0.2500} & 25.79 & 1.250 \\" in files["table.tex"]
        assert files["table.tex"].count(r"\begin{tabular}") == files["table.tex"].count(r"\caption") == 1
        assert re.search(r"^sparsegpt +1.00 MB +9.49\* +0.2500\* +25.79 +1.250$", files["table.txt"], re.MULTILINE)
        assert float(sheet(files)["wanda"]["ptb, gptq, seqlen=32, perplexity"]) == pytest.approx(math.exp(2.5))
        assert all(result.command in files[name] for result in pruned for name in FILES if name != "table.tex")

    def test_metrics_and_intervals_are_chosen(self, tmp_path):
        files = written(tmp_path, candidate(tmp_path, "a", 3), metrics=["top1_agreement", "perplexity"], intervals=True)
        assert grid(files)[0] == ["model", "top-1", "perplexity"] and grid(files)[2][2] == "20.09 [12.02, 33.57]"
        assert r"20.09$^{+\textrm{13.48}}_{-\textrm{8.07}}$ \\" in files["table.tex"]
        for metrics, message in ((["kl"], "Did you mean kl_"), (["accuracy"], "No result has accuracy"), ([], "empty")):
            with pytest.raises(stages.UserError, match=message):
                written(tmp_path, candidate(tmp_path, "a", 3), metrics=metrics)

    def test_a_data_frame_has_the_same_table(self, pruned):
        frame = stages.table(pruned, ["perplexity", "kl_divergence"])
        assert list(frame.index) == ["original", "wanda", "sparsegpt"] and frame.equals(stages.table(pruned))
        assert list(frame.columns) == [(a, b) for a in ("wikitext2", "ptb") for b in ("perplexity", "kl_divergence")]
        assert frame["ptb", "kl_divergence"].tolist() == pytest.approx([0, 0.5, 1.25])
        assert frame.loc["original", ("ptb", "perplexity")] == pytest.approx(math.exp(2))
        assert stages.table(pruned, intervals=True).loc["wanda", ("ptb", "perplexity_low")] == pruned[1].perplexity_low
        assert stages.table([]).empty

    def test_the_model_card_says_all_that_its_reader_needs(self, tmp_path):
        run = {"engine": "llama_cpp", "engine_build": "0.3.38", "dtype": None, "reference_commit": "c" * 40}
        result = candidate(tmp_path, "Q4_K_M", 2.5, reference="team/model", own_notes=["9 rows were cut."], **run)
        card = plain(written(tmp_path, result, metrics=["perplexity"])["model_card.md"])
        assert "| file | size | bits a weight | KL | top-1 agreement |" in card
        assert "| Q4_K_M | 1.00 MB | 8.00 | 0.5000 | 50.00% |" in card and "| Q4_K_M | 12.18 |" in card
        facts = [f"team/model, at commit {'c' * 40}", "build 0.3.38", "lmstages 1.2.3", result.command]
        assert all(fact in card for fact in [*facts, "9 rows were cut.", "-by-size-wikitext2.png)"])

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
        files = written(tmp_path, evaluation(tmp_path, "a"), evaluation(tmp_path, "b", **{key: value}))
        assert said_once(files, f"they differ in {key}.")
        a, b = ({name for name, value in row.items() if value} - {"model", "notes"} for row in sheet(files).values())
        assert not a & b and all(shown in name for name in b)

    def test_labels_and_a_new_key_that_is_off_part_no_columns(self, tmp_path):
        renamed = {"dataset": "mine", "text": "1234", "protocol": "own", "budget": None, "shuffle": False}
        files = written(tmp_path, evaluation(tmp_path, "a"), evaluation(tmp_path, "b", **renamed))
        assert "Note" not in files["table.txt"]
        assert all(row["wikitext2 / mine, gptq / own, seqlen=32, perplexity"] for row in sheet(files).values())

    def test_equal_settings_that_scored_other_tokens_share_no_column(self, tmp_path):
        files = written(tmp_path, evaluation(tmp_path, "a"), evaluation(tmp_path, "b", windows=2))
        assert said_once(files, "they differ in scored_tokens") and "scored_tokens=62:" in files["table.txt"]

    def test_another_version_of_the_scorer_is_noted_unless_it_repeats_a_number(self, tmp_path):
        old = evaluation(tmp_path, "a", scorer="1", asked_at=1)
        files = written(tmp_path, old, evaluation(tmp_path, "a", scorer="2", asked_at=2))
        assert list(sheet(files)) == ["a"] and "scorer" not in files["table.txt"]
        files = written(tmp_path, old, evaluation(tmp_path, "a", 4, scorer="2", asked_at=2))
        assert list(sheet(files)) == ["a", "a (earlier run 1)"]
        assert said_once(files, "versions of the scorer: 2 for a; 1 for a (earlier run 1).")

    def test_mixed_tokenizers_are_noted_and_compete_in_bits_per_byte(self, tmp_path):
        files = written(tmp_path, evaluation(tmp_path, "a"), evaluation(tmp_path, "b", 4, tokenizer="bbbb"))
        assert said_once(files, "different tokenizers: aaaa for a; bbbb for b.")
        assert grid(files)[1] == ["a", "20.09", f"**{3 / 4 / math.log(2):.4f}**"]

    def test_a_column_of_several_engines_says_what_ran_each_row(self, tmp_path):
        gguf = evaluation(tmp_path, "q4", engine="llama_cpp", engine_build="0.3.38", dtype=None)
        files = written(tmp_path, gguf, evaluation(tmp_path, "a"), evaluation(tmp_path, "onnx", dtype=None))
        for words in ("q4 ran on llama.cpp", "a ran in torch in float32", "onnx ran outside torch"):
            assert said_once(files, words)

    def test_a_result_s_own_note_is_in_every_format_with_its_rows(self, tmp_path):
        cut = evaluation(tmp_path, "a", own_notes=["3 conversations were cut."])
        assert said_once(written(tmp_path, cut, evaluation(tmp_path, "b")), "a: 3 conversations were cut.")

    def test_no_result_hides_another_under_the_same_name(self, tmp_path):
        files = written(tmp_path, evaluation(tmp_path, "a"), evaluation(tmp_path, "a", dtype="float16"))
        assert list(sheet(files)) == ["a (dtype=float32)", "a (dtype=float16)"]
        files = written(tmp_path, evaluation(tmp_path, "a"), evaluation(tmp_path, "a", 4))
        assert list(sheet(files)) == ["a", "a #2"]

    def test_a_model_with_two_references_has_a_row_for_each(self, tmp_path):
        files = written(tmp_path, *(evaluation(tmp_path, "a", reference=name) for name in (None, "r", "s")))
        assert list(sheet(files)) == ["r", "s", "a against r", "a against s"]

    def test_a_text_that_is_not_canonical_is_said_once_in_words(self, tmp_path):
        files = written(tmp_path, *(candidate(tmp_path, name, 3, canonical=False) for name in "abc"))
        assert said_once(files, "WikiText-2: The text is a local copy that differs from the published split.")

    @pytest.mark.parametrize(("protocol", "metric"), [("lm_eval", "word perplexity"), ("lambada", "accuracy")])
    def test_a_protocol_leads_with_its_published_metric(self, tmp_path, protocol, metric):
        assert grid(written(tmp_path, evaluation(tmp_path, protocol=protocol)))[0][1] == metric

    def test_formulas_stay_text(self, tmp_path):
        names, tags = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", 'a,"b"'], {"t": "@x"}
        files = written(tmp_path, *(evaluation(tmp_path, one, dataset="=2", command="=3", tags=tags) for one in names))
        assert set(sheet(files)) == {"'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", 'a,"b"'}
        assert sheet(files)["'+1"]["'=2, gptq, seqlen=32, perplexity: command"] == "'=3"
        row = next(csv.DictReader(files["results.csv"].splitlines()))
        assert (row["name"], row["tags.t"]) == ("'=1+1", "'@x")

    def test_markup_and_control_characters_stay_text(self, tmp_path):
        name = "[x]*_|<b>&$%#{}\\--\n\x1b\udcff"
        files = written(tmp_path, evaluation(tmp_path, name, command="echo '```\n\\end \udcff'"))
        assert r"--\n\x1b\udcff  20.09" in files["table.txt"]
        assert r"| \[x\]\*\_\|\<b\>\&\$%\#{}\\--\\n\\x1b\\udcff | 20.09" in files["table.md"]
        assert files["table.md"].endswith("``````sh\necho '```\n\\end \\udcff'\n``````\n")
        escaped = r"{[}x{]}{*}\_\textbar{}\textless{}b\textgreater{}\&\$\%\#\{\}\textbackslash{}-{}-\textbackslash{}n"
        assert f"\n{escaped}" in files["table.tex"]

    def test_a_wide_table_is_folded_for_the_terminal(self, tmp_path):
        files = written(tmp_path, *(evaluation(tmp_path, "a", dataset=f"set{number}") for number in range(10)))
        assert [line.count("20.09") for line in files["table.txt"].splitlines() if line.startswith("a ")] == [7, 3]
        assert max(map(len, files["table.txt"].partition("Perplexity on")[0].splitlines())) <= 120

    def test_wide_characters_keep_the_columns_aligned(self, tmp_path):
        text = written(tmp_path, evaluation(tmp_path, "abcdefgh"), evaluation(tmp_path, "模型"))["table.txt"]
        assert [line.index("20.09") for line in text.splitlines() if "20.09" in line] == [10, 8]

    @pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
    @pytest.mark.parametrize("package, long", [("booktabs,graphicx", "a very long name " * 4), ("array", "")])
    def test_the_latex_compiles_and_fits_a_page(self, tmp_path, package, long):
        names = ("Q4_K_M & 5%", f"[w3]{long}", "α≤λ é")
        written(tmp_path, *(candidate(tmp_path, name, 2.1, own_notes=["A note: 5% & $."]) for name in names))
        tables = ["table", *(f"tables/{path.stem}" for path in (tmp_path / "out/tables").glob("*.tex") if long)]
        body = "".join(rf"\input{{{name}}}" for name in tables)
        source = rf"\documentclass{{article}}\usepackage{{{package}}}\begin{{document}}{body}\end{{document}}"
        (tmp_path / "out/paper.tex").write_text(source)
        words = ["pdflatex", "-halt-on-error", "paper"]
        done = subprocess.run(words, cwd=tmp_path / "out", capture_output=True, errors="replace")
        assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout


@pytest.mark.filterwarnings("error")
def test_overflow_and_a_single_window_are_reported(tmp_path):
    huge, single = evaluation(tmp_path, "模型 $^$", 800), evaluation(tmp_path, "b", windows=1, dataset="wiki")
    files = written(tmp_path, huge, single, evaluation(tmp_path, "c", 30), intervals=True)
    assert grid(files)[2] == ["b", "-", "20.09"] and "overflow" in grid(files)[1][1] and "1.07e+13" in grid(files)[3][1]
    assert sheet(files)["模型 $^$"]["wikitext2, gptq, seqlen=32, perplexity: notes"] == "overflow"


def test_an_empty_report_says_what_to_run(tmp_path):
    files = written(tmp_path)
    assert list(files) == FILES and all("evaluate" in files[name] for name in ("table.txt", "report.html"))
