"""The card and the page say which file to take."""

import hashlib
import re
from pathlib import Path

import pytest

import stages
from stages import UserError
from tests.models.llama_programs import NEEDS_LIBRARY
from tests.projects import prose, run_here
from tests.scoring.ggufs import convert, write_llama

pytestmark = [pytest.mark.usefixtures("work", "no_charts"), pytest.mark.newest]
TEXT = ["reference=llama", "dataset.path=texts", "dataset.domain=file", "dataset.eval_split=all", "seqlen=32"]


@pytest.fixture(autouse=True)
def files(work):
    """`Wrong` is as large as `Q8_0`, and from other weights."""
    Path("texts").mkdir()
    for seed, name in enumerate(("code", "prose")):
        Path(f"texts/{name}.txt").write_text(prose(150, seed))
    for kind in ("Q4_0", "Q8_0"):
        convert("llama", f"My-Model-{kind}.gguf", kind)
    convert(write_llama("other", seed=1), "My-Model-Wrong.gguf", "Q5_0")


def card(*words):
    run_here("evaluate", *sorted(map(str, Path().glob("*.gguf")), reverse=True), *TEXT, *words)
    return (run_here("report", "--out=report") / "model_card.md").read_text("utf-8").replace("\\", "")


def test_the_card_opens_with_the_files_by_size_and_says_which_to_take():
    text = card()
    head, first = text.split("\n\n")[1:3]
    assert re.fullmatch(r"\*\*Take Q8_0 \(.*\) if it fits in your memory; otherwise Q4_0 \(.*\)\.\*\*", head)
    rows = [line.split(" | ") for line in first.splitlines()]
    assert [row[0] for row in rows[2:]] == ["| Q4_0", "| Wrong †", "| Q8_0"] and len(rows[0]) == 5
    assert "Q4_0 beats Wrong" in text and "| code.txt | prose.txt |" in text.partition("### KL by domain")[2]
    content = Path("My-Model-Q4_0.gguf").read_bytes()
    assert rows[2][1] == f"{len(content) / 1000:.1f} kB" and f"{len(content):,} bytes, Q4_0 100%." in text
    assert hashlib.sha256(content).hexdigest() in text
    shown, method = text.split("<details>")
    assert shown.count("lmstages evaluate") == 1 and "model=My-Model-Q4_0.gguf" in shown and "protocol=gptq:" in method
    page = Path("report/report.html").read_text("utf-8")
    assert page.index(head.strip("*")) < page.index('id="results"')


def test_many_domains_are_rows():
    Path("My-Model-Wrong.gguf").unlink()
    table = card().partition("### KL by domain\n\n")[2].splitlines()
    kl = stages.results(name="My-Model-Q4_0.gguf")[0].domains["code.txt"]["kl_divergence"]
    assert table[0] == "| domain | Q4_0 | Q8_0 |" and table[3].startswith(f"| code.txt | {kl:#.4g} | ")


@NEEDS_LIBRARY
def test_kv_cache_types_have_a_table_of_their_own():
    text = card("kv_cache=f16,bf16", "engine=llama_cpp")
    assert text.split("\n\n")[2].count("\n") == 4
    table = text.partition("### KV cache types\n\n")[2].partition("\n\n")[0].splitlines()
    assert table[0] == "| file | f16 | bf16 |" and len(table) == 5 and "–" not in "".join(table)


def test_compare_takes_domains(capsys):
    names = ["My-Model-Q4_0.gguf", "My-Model-Q8_0.gguf"]
    run_here("evaluate", *names, *TEXT)
    a, b = stages.results()
    for domain in ("code.txt", "prose.txt"):
        found = stages.compare(a, b, domain)
        assert found.kl_difference == pytest.approx(
            a.domains[domain]["kl_divergence"] - b.domains[domain]["kl_divergence"]
        )
        assert 0 < found.kl_difference_low < found.kl_difference
    run_here("compare", *names, "--domain=all", "--require=kl_difference_low>=0")
    assert re.findall(r"texts, (\S+):", capsys.readouterr().out) == ["code.txt", "prose.txt"]
    with pytest.raises(SystemExit, match="the results' domains are: code.txt, prose.txt"):
        run_here("compare", *names, "--domain=math")
    with pytest.raises(UserError, match="has no domain 'math'"):
        stages.compare(a, b, "math")
