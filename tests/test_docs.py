"""Runs each `sh` and `python` block of the README and the manual. `console` blocks need a network, a GPU or a cluster.

The pages' model names are folders of tiny random models here, and their corpora are tiny local copies.
"""

import gzip
import json
import re
import shlex
from contextlib import nullcontext, suppress

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from stages.cli.init import init
from tests import manual
from tests.models import llama_programs
from tests.projects import ROOT, prose, run_here, shell, write_corpus, write_model
from tests.scoring.ggufs import convert, write_llama

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    root = tmp_path_factory.mktemp("reader")
    init(root)
    for seed, name in enumerate(("openai-community/gpt2", "distilbert/distilgpt2")):
        write_model(root / name, seed, context=1024)
    lines = "".join(f" {prose(60, seed)} \n" for seed in range(20))
    rows = "".join(json.dumps({"text": prose(700, seed), "body": prose(700, seed)}) + "\n" for seed in range(3))
    names = [f"wikitext-2-raw/wiki.{split}.raw" for split in ("train", "valid", "test")]
    names += [f"ptb/ptb.{split}.txt" for split in ("train", "valid", "test")]
    files = {f"data/{name}": lines.encode() for name in names} | {"notes.txt": lines.encode()}
    packed = ["data/c4/c4-train.00000-of-01024.json.gz", "logs/day/a.jsonl.gz"]
    for name, content in (files | dict.fromkeys(packed, gzip.compress(rows.encode()))).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    write_corpus(root / "my-data")
    return root


def write_gguf_files():
    if not llama_programs.HAS_DRY_RUN:
        pytest.skip("needs a llama-quantize with --dry-run on the PATH")
    convert(write_llama("original", max_position_embeddings=512), "BF16.gguf")
    llama_programs.run("llama-quantize", "BF16.gguf", "Q4_K_M.gguf", "Q4_K_M")


def run_line(words, monkeypatch):
    if words[0] == "cd":
        monkeypatch.chdir(words[1])
    elif words[0] == "lmstages":  # in this process, which has done the imports
        with suppress(SystemExit) if "--help" in words else nullcontext():
            run_here(*words[1:])
    else:
        shell(*words)


@pytest.mark.filterwarnings("ignore::stages.messages.DataWarning", "ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_the_examples_run(page, reader, monkeypatch, capsys):
    if page.name == "api.md":
        pytest.importorskip("optimum.quanto")
    if page.name == "runtimes.md":
        pytest.skip("`make test-runtimes` runs this page")
    monkeypatch.chdir(reader)
    monkeypatch.delenv("LMSTAGES_HOME")
    monkeypatch.setenv("LMSTAGES_DATA", str(reader / "data"))
    if page.name == "allocate.md":
        write_gguf_files()
    name = "openai-community/gpt2"
    names = {"model": AutoModelForCausalLM.from_pretrained(name), "tokenizer": AutoTokenizer.from_pretrained(name)}
    for language, text in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(text, names)
            continue
        for line in text.replace("\\\n", " ").splitlines():
            if page.name == "study.md":  # its point is that this is another process
                shell(*shlex.split(line))
                continue
            run_line(shlex.split(line, comments=True), monkeypatch)
            assert "Error" not in capsys.readouterr().err
    if page.name == "study.md":
        table = (reader / "study-report/table.txt").read_text("utf-8")
        assert len(names["results"]) == 18 and "Wanda 60%" in table and names["frame"].shape == (10, 5)
        assert (reader / "study-report/figures/perplexity-by-sparsity-wikitext2.pdf").exists()
        study = "".join(text for _, text in BLOCK.findall(page.read_text("utf-8"))[1:])
        assert len(list(filter(None, study.splitlines()))) <= 25
    if page.name == "allocate.md":
        ours, stock = ((reader / f"{name}.gguf").stat().st_size for name in ("mine", "Q4_K_M"))
        assert 0.97 * stock < ours <= stock and (reader / "imatrix/imatrix.gguf").exists()
    if page.name == "api.md":
        assert 0 < names["after"].kl_divergence < 5 and names["after"].top1_agreement > 0.2
        assert "int8" in names["page"].read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_command_is_run_above_or_is_marked_as_not(page):
    """Blocks of `sh` and `python` are run. A command in any other block starts with $, which the README explains."""
    for kind, text in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL):
        assert kind in ("sh", "python", "text", "yaml") or (kind == "console" and text.startswith("$ ")), text


def test_the_tables_of_keys_and_metrics_are_current():
    text = "".join(page.read_text("utf-8") for page in manual.PAGES)
    assert all(table in text for table in manual.TABLES.values()), "Run `make manual`."
