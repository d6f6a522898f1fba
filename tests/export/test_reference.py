"""A reference as one file: it gives the original's numbers anywhere, and is refused if it does not fit."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer

import stages
from stages import UserError
from stages.scoring import reference_file
from tests.corpus.hub import Hub
from tests.pipeline.test_sampled_replies import TEMPLATE, chat_model, write_rows
from tests.projects import ROOT, prose, run_here, shell, unpack_format, words_of, write_tokenizer
from tests.scoring.ggufs import convert, write_llama

pytestmark = [pytest.mark.usefixtures("work"), pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")]
FILE, TEXT = "original.safetensors", ["dataset.path=corpus", "seqlen=32", "budget=200"]


def export(*words):
    write_llama("candidate", seed=1)
    return run_here("export", "reference", FILE, *(words or ("reference=llama", *TEXT)))


def leave_only_the_file(monkeypatch, tmp_path):
    for name in ("llama", "corpus", "prompts.jsonl"):
        shutil.move(name, tmp_path) if Path(name).exists() else None
    monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path / "stranger"))


@pytest.mark.parametrize(
    "words",
    [
        TEXT,
        [*TEXT, "protocol=sliding", "stride=8", "reference_dtype=bfloat16"],
        ["dataset.path=prompts.jsonl", "replies=sampled", "reply_tokens=6", "dataset.domain=kind"],
    ],
    ids=["text", "bfloat16", "replies"],
)
def test_the_file_gives_the_original_s_numbers_in_the_same_table(words, monkeypatch, tmp_path, capsys):
    chat_model("llama")
    write_rows({"prompt": prose(3, seed), "kind": "ab"[seed % 2]} for seed in range(8))
    export("reference=llama", *words)
    assert "It holds that text" in capsys.readouterr().err
    run_here("evaluate", "candidate", "reference=llama", "tokenizer=llama", *words)
    (expected,) = stages.results()
    leave_only_the_file(monkeypatch, tmp_path)
    found = stages.perplexity("candidate", reference=FILE)
    assert (found.settings, found.metrics, found.domains) == (expected.settings, expected.metrics, expected.domains)
    assert found.notes == expected.notes and found.reference_command == expected.reference_command
    assert stages.table([expected, found]).equals(stages.table([expected]))
    assert run_here("evaluate", *words_of(found.command)) and len(stages.results()) == 1


def test_the_file_is_plain_safetensors_and_holds_nothing_of_this_machine_and_no_unscored_text(work):
    chat_model("llama")
    export(f"reference={work}/llama", f"dataset.path={work}/corpus", *TEXT[1:])
    content = Path(FILE).read_bytes()
    assert str(work.parent).encode() not in content and TEMPLATE[:20].encode() not in content
    with safe_open(FILE, "np") as file:
        ids, plan = (file.get_tensor(f"chunk/data/{name}.npy") for name in ("values", "plan"))
        assert file.get_tensor("reference/data/states.npy").shape == ((plan[1] - plan[2]).sum(), 64)
    assert 0.9 * plan[1].sum() < np.count_nonzero(ids) <= plan[1].sum() < len(ids) / 2


def test_a_file_on_the_hub_a_gguf_file_and_a_model_in_memory(monkeypatch, tmp_path):
    export()
    convert("candidate", "a.gguf")
    expected = stages.perplexity("candidate", reference=FILE).kl_divergence
    model, tokenizer = AutoModelForCausalLM.from_pretrained("candidate"), AutoTokenizer.from_pretrained("candidate")
    found = [stages.perplexity(model, tokenizer, reference=FILE), stages.perplexity(model, reference=FILE)]
    with Hub() as hub:
        hub.use(monkeypatch, tmp_path / "hub")
        hub.add("team/release", {FILE: Path(FILE).read_bytes()}, commit="a" * 40)
        found.append(stages.perplexity("a.gguf", reference=f"team/release:{FILE}"))
    assert_allclose([result.kl_divergence for result in found], expected, rtol=5e-3)
    assert f"reference_revision={'a' * 40}" in found[-1].command


def test_force_scores_only_the_candidate(steps):
    export()
    run_here("evaluate", "candidate", f"reference={FILE}")
    steps()
    run_here("evaluate", "candidate", f"reference={FILE}", "--force")
    assert steps() == ["score", "evaluate"]


@pytest.mark.slow
def test_dvc_repro_calibrates_on_its_own_text_and_evaluates_on_the_file_s(project):
    run_here("export", "reference", FILE, "reference=sibling", "limit=3")
    expected = stages.perplexity("model", reference=FILE).kl_divergence
    (project / "params.yaml").write_text(f"{(project / 'params.yaml').read_text()}reference: {FILE}\nseqlen: 16\n")
    shell("dvc", "repro")
    assert f'"kl_divergence": {expected}' in (project / "out/evaluate/metrics.json").read_text()
    assert np.load(project / "out/sample/input_ids.npy").shape == (4, 16)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("seqlen=16", "seqlen=16 contradicts the reference file, which was made with seqlen=32"),
        ("dataset=wikitext2", "which was made with dataset=files"),
        ("dataset.path=corpus", "which decides that itself"),
        ("protocol=sliding", "which was made with protocol=gptq"),
        ("limit=2", "which was made with limit=null"),
        ("reference_dtype=bfloat16", "which was made with reference_dtype=float32"),
        ("tokenizer=llama", "which decides that itself"),
        ("nsamples=3", "would ignore nsamples"),
    ],
)
def test_a_key_must_agree_with_the_file(word, message):
    export()
    run_here("evaluate", "candidate", f"reference={FILE}", "seqlen=32", "budget=200", "protocol=gptq")
    with pytest.raises(SystemExit, match=message):
        run_here("evaluate", "candidate", f"reference={FILE}", word)


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


def inside(name):
    return reference_file.ReferenceFile(Path(FILE)).array(name).offset + 9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[:-1], "is truncated: it has"),
        (lambda content: content[:300], "is truncated within its header"),
        (lambda content: b"", "is not a file from `lmstages export reference`"),
        (lambda content: Path("llama/model.safetensors").read_bytes(), "For a checkpoint, name its folder"),
        (lambda content: content.replace(b'\\"seqlen\\": 32', b'\\"seqlen\\": 64'), "its header fails its checksum"),
        (lambda content: content.replace(b'"version": "1"', b'"version": "2"'), "of version 2. Upgrade"),
        (lambda content: flipped(content, inside("reference/data/states.npy")), "states.npy fails its checksum"),
        (lambda content: flipped(content, inside("chunk/data/values.npy")), "values.npy fails its checksum"),
        (lambda content: flipped(content, inside("tokenizer/backend.json")), "backend.json fails its checksum"),
    ],
)
def test_a_cut_or_altered_file_is_refused(change, message):
    export()
    Path(FILE).write_bytes(change(Path(FILE).read_bytes()))
    with pytest.raises(UserError, match=message):
        stages.perplexity("candidate", reference=FILE)


def test_a_model_of_another_vocabulary_is_refused():
    export()
    write_tokenizer("candidate", seed=1)
    convert("candidate", "a.gguf")
    for model in ("candidate", "a.gguf"):
        with pytest.raises(UserError, match="in that of the reference file. Take a reference file of the model's own"):
            stages.perplexity(model, reference=FILE)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["llama/model.safetensors", "reference=llama"], "exists, and is no reference file"),
        (["original.bin", "reference=llama"], "ends in .safetensors"),
        ([FILE, "model=llama"], "Name the original model with reference="),
    ],
)
def test_an_export_is_refused(words, message):
    with pytest.raises(SystemExit, match=message):
        run_here("export", "reference", *words, *TEXT)


def test_a_file_of_version_1_opens():
    """It was exported from the model of the project that format 1 stored."""
    model = unpack_format(1, Path("stored")) / "project/model"
    result = stages.perplexity(model, reference=ROOT / "tests/data/reference-1.safetensors")
    assert result.kl_divergence < 1e-6 and result.tokens_scored == 62 and result.settings["dataset"] == "corpus"
