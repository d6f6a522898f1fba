"""Recipes, slow tokenizers and samples of unequal length, through the commands and the API."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from stages import UserError, build, calibration, perplexity
from stages.config.compose import Conf, combine, compose
from stages.export.samples import to_dataset, write_text
from stages.messages import DataWarning
from stages.util.ragged import Ragged
from tests.projects import FREE_TEXT, ROOT, commands_in, perplexities, perplexity_in, run_here, shell, words_of
from tests.tokens.slow_toys import plain_slow, write_fast_twin, write_llama

pytestmark = pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")
CONF = Conf.read()
TEXTS = [
    "A short one.",
    "An <unk> stands here, and this row goes on for rather longer than the first.",
    "Mid length row.",
]
ROWS = {"name": "files", "path": "rows.jsonl", "eval_split": None}


def configured(params=None, **given):
    return compose(CONF, combine(CONF, params or {}, given))


@pytest.fixture
def llama(project, monkeypatch):
    (project / "wikitext-2-raw").mkdir()
    for split in ("train", "test"):
        (project / f"wikitext-2-raw/wiki.{split}.raw").write_text(
            FREE_TEXT.read_text("utf-8")[:3000] + " <unk> x\n", "utf-8"
        )
    (project / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    (project / "params.yaml").write_text("model: llama\n")
    monkeypatch.setenv("LMSTAGES_DATA", str(project))
    return write_fast_twin(write_llama(project / "llama", context=256, legacy=True))


@pytest.mark.parametrize("recipe", CONF.options("recipe"))
def test_the_manual_s_table_gives_each_recipe_s_defaults(recipe):
    config = configured(recipe=recipe)
    row = next(
        line
        for line in (ROOT / "docs/recipes.md").read_text("utf-8").splitlines()
        if line.startswith(f"| `{recipe}` |")
    )
    _, _, dataset, sampler, size, seed, *_ = (cell.strip(" `") for cell in row.split("|"))
    assert (dataset, sampler, int(seed)) == (config.dataset.name, config.dataset.sampler, config.seed)
    assert size.startswith(f"{config.nsamples:,} ")
    assert size.endswith("context" if config.whole_context else f" {config.sample_seqlen:,}")


def test_other_keys_override_a_recipe_and_a_dataset_keeps_the_repository_s_rules():
    config = configured(recipe="SparseGPT", dataset="PTB", seed=5)
    assert (config.recipe, config.dataset.name, config.eval_dataset.name, config.seed) == (
        "sparsegpt",
        *["ptb_new"] * 2,
        5,
    )
    config = configured(recipe="awq", **{"dataset.path": "mine.jsonl"})
    assert (config.dataset.sampler, config.eval_dataset.path, config.eval_dataset.detokenizer) == (
        "packed_rows",
        "mine.jsonl",
        None,
    )
    assert configured(recipe="wanda", **{"dataset.sampler": "documents"}).dataset.sampler == "documents"
    assert not configured(recipe="wanda", slow_tokenizer=False).slow_tokenizer
    assert [configured(recipe="svd_llm", model=name).slow_tokenizer for name in ("x/llama", "x/opt-1b")] == [
        True,
        False,
    ]


def test_a_recipe_on_the_command_line_wins_over_params_yaml_but_not_over_its_own_file():
    params = {"dataset": "files", "dataset.path": "x", "seed": 0, "seqlen": 9, "limit": 3}
    config = configured(params, recipe="omniquant")
    assert (config.dataset.name, config.dataset.path, config.seed, config.seqlen, config.limit) == (
        "wikitext2",
        None,
        2,
        None,
        3,
    )
    config = configured(params | {"recipe": "omniquant"})
    assert (config.dataset.name, config.seed, config.slow_tokenizer) == ("files", 0, True)
    assert configured({"recipe": "omniquant"}, recipe=None).seed == 0


@pytest.mark.parametrize(
    ("text", "cause"), [("nsample: 3", "Did you mean nsamples"), ("calibration: [c4]", "must hold lines")]
)
def test_a_project_s_own_recipe_is_used_and_checked(project, text, cause):
    (project / "conf/recipe/mine.yaml").write_bytes(
        b"\xef\xbb\xbfnsamples: 3\r\ndataset: {name: files, path: corpus}\r\n"
    )
    assert calibration(None, "model", recipe="mine").shape == (3, 32)
    (project / "conf/recipe/mine.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        calibration(None, "model", recipe="mine")
    with pytest.raises(UserError, match="no recipe named 'wand'. Choose from aqlm"):
        calibration(None, "model", recipe="wand")


def test_a_sweep_of_recipes_shows_in_one_table_why_they_differ(llama, capsys, no_charts):
    run_here("evaluate", "-m", "recipe=gptq,wanda,spinquant,llm_pruner")
    said = " ".join(capsys.readouterr().err.rpartition("\nPerplexity on")[2].split())
    setups = re.findall(r"\): protocol=gptq, seqlen=(\d+), recipe=\S+, bos=(\w+).*?slow_tokenizer=(\w+)", said)
    assert setups == [("256", "tokenizer", "true"), ("256", "none", "false"), ("128", "tokenizer", "true")], said
    report = run_here("report")
    figures = {column: figure for row in perplexities(report).values() for column, figure in row.items()}
    assert len(figures) == 3 and any("gptq+wanda" in column for column in figures)
    again = [perplexity_in(run_here("evaluate", *words_of(command))) for command in set(commands_in(report))]
    assert set(again) == set(figures.values())


def test_dvc_repro_gives_spinquant_a_tokenizer_for_each_branch(llama, project):
    (project / "params.yaml").write_text("model: llama\nrecipe: spinquant\nnsamples: 2\n")
    shell("dvc", "repro", "sample", "chunk@eval")
    text = "\n\n".join(
        line if line.strip() else ""
        for line in Path("wikitext-2-raw/wiki.test.raw").read_text("utf-8").splitlines(True)
    )
    fast = Tokenizer.from_file("llama/tokenizer.json")
    assert np.load("out/train/chunk/data/values.npy").tolist() == plain_slow(llama)(text)
    assert np.load("out/eval/chunk/data/values.npy").tolist() == fast.encode(text, add_special_tokens=False).ids


def test_a_tokenizer_in_memory_gives_way_to_its_files_unless_it_was_changed(llama):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)
    result = perplexity(model, tokenizer, recipe="wanda")
    assert result.settings["slow_tokenizer"] and result.perplexity == perplexity("llama", recipe="wanda").perplexity
    tokenizer.add_tokens(["lighthouse"])
    with pytest.raises(UserError, match="differs from them in vocab_size"):
        perplexity(model, tokenizer, recipe="wanda")
    tokenizer.name_or_path = ""
    with pytest.raises(UserError, match="need the tokenizer's files"):
        calibration("wikitext2", tokenizer, seqlen=8, slow_tokenizer=True)


def test_a_slow_tokenizer_of_another_vocabulary_is_refused(llama):
    with pytest.raises(UserError, match="does not match the model"):
        perplexity("model", "llama", "wikitext2", slow_tokenizer=True)


def test_samples_of_unequal_length_keep_their_lengths_in_every_export(llama, tmp_path, no_charts):
    settings = {"recipe": "llm_compressor", "slow_tokenizer": True, "seqlen": 20, "nsamples": 3}
    expected = [plain_slow(llama)(TEXTS[index])[:20] for index in np.random.default_rng(42).permutation(3)]
    folder, rows = build("sample", dataset=ROWS, model="llama", **settings), calibration(ROWS, "llama", **settings)
    assert [row.tolist() for row in rows] == expected and len(set(map(len, expected))) == 3
    assert [row.tolist() for row in torch.load(folder / "samples.pt")] == [[row] for row in expected]
    assert np.load(folder / "lengths.npy").tolist() == list(map(len, expected))
    for dataset in (to_dataset(folder), to_dataset(rows)):
        assert list(dataset["input_ids"]) == expected and list(dataset["attention_mask"]) == [
            [1] * len(row) for row in expected
        ]
    write_text(folder, tmp_path / "text")
    assert {TEXTS[0], TEXTS[2]} < set((tmp_path / "text").read_text().strip().split("\n\n"))

    sources = [ROWS | {"sampler": "first_rows", "weight": 1}, {"name": "wikitext2", "weight": 1}]
    mixed = calibration({"name": "mixture", "sources": sources}, "llama", 6, 20, slow_tokenizer=True)
    assert sorted(map(len, mixed)) == sorted([*map(len, expected), 20, 20, 20])


def test_fewer_samples_than_asked_for_bring_a_warning(llama):
    with pytest.warns(DataWarning, match="only 1 usable rows or draws for nsamples=128"):
        assert calibration(ROWS, "llama", seqlen=20, recipe="auto_round").shape == (1, 20)


@pytest.mark.parametrize("name", ["pile_val", "pile_10k", "alpaca", "pg19", "proof_pile", "ultrachat"])
def test_any_data_files_in_a_corpus_s_folder_are_its_local_copy(project, monkeypatch, name):
    folder = project / name.replace("_", "-")
    folder.mkdir()
    rows = [{"text": text, "messages": [{"role": "user", "content": text}]} for text in TEXTS]
    for file, row in zip(("a.jsonl", "b.json", "test_sft.jsonl"), rows, strict=True):
        (folder / file).write_text(json.dumps(row) + "\n")
    monkeypatch.setenv("LMSTAGES_DATA", str(project))
    role = "eval" if name in ("pg19", "proof_pile") else "train"
    with pytest.warns(DataWarning, match="not canonical"):
        found = Ragged.open(build("download", dataset=name, role=role) / "data")
    assert [TEXTS[index] in found.text(index) for index in range(len(found))] == [True] * (
        2 if name == "ultrachat" else 3
    )
