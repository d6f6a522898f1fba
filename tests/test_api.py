import json
import logging
import math
import os

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer

import stages
from stages.compat import loader_data
from stages.messages import DataWarning, UserError
from tests.projects import prose

pytestmark = pytest.mark.usefixtures("project")
CORPUS = {"name": "files", "path": "corpus"}


def load(name):
    return AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize("sampler", ["stream", "documents", "chunks"])
def test_calibration_equals_the_sample_stage(sampler):
    dataset = CORPUS | {"sampler": sampler}
    ids = stages.calibration(dataset, AutoTokenizer.from_pretrained("model"), nsamples=5, seqlen=8, seed=3)
    folder = stages.build("sample", dataset=dataset, model="model", nsamples=5, seqlen=8, seed=3)
    assert ids.dtype == torch.int64 and ids.tolist() == np.load(folder / "input_ids.npy").tolist()
    assert torch.equal(torch.cat(torch.load(folder / "samples.pt", weights_only=True)), ids)


def test_a_new_seed_or_length_runs_no_stage_and_tensors_are_the_caller_s(steps):
    first = stages.calibration(CORPUS, "model", 4, 8)
    kept = first.clone()
    first.zero_()
    steps()
    assert stages.calibration(CORPUS, "model", 4, 16, seed=np.int64(1)).shape == (4, 16)
    assert steps() == []
    assert torch.equal(stages.calibration(CORPUS, "model", 4, 8), kept)


def test_texts_in_memory_and_a_tokenizer_with_no_backend(project):
    texts, tokenizer = [prose(30, seed) for seed in range(3)], ByT5Tokenizer()
    stream = tokenizer("\n\n".join(texts)).input_ids
    for row in stages.calibration(texts, tokenizer, 3, 16).tolist():
        assert any(stream[start : start + 16] == row for start in range(len(stream)))
    model = torch.nn.Embedding(len(tokenizer), len(tokenizer), _weight=torch.zeros(len(tokenizer), len(tokenizer)))
    assert stages.perplexity(model, tokenizer, texts, 16).perplexity == pytest.approx(len(tokenizer))
    assert not (project / ".dvc/cache").exists()


def test_a_named_tokenizer_with_no_backend_is_keyed_by_its_files(project, steps):
    (tokenizer := ByT5Tokenizer()).save_pretrained("bytes")
    expected = tokenizer((project / "corpus/train.txt").read_text()).input_ids
    assert loader_data.tokens(CORPUS, "bytes", as_originals=False).values.tolist() == expected
    steps()
    assert stages.calibration(CORPUS, "bytes", 2, 8).shape == (2, 8)
    assert steps() == ["tokenizer"]  # the loaders take transformers' rebuilt tokenizer, which is the same here


def test_text8_s_symbols_need_no_tokenizer(project):
    (project / "corpus/train.txt").write_text("ab z")
    folder = stages.build("chunk", dataset=CORPUS | {"encoding": "text8"}, model="./no/such/model", seqlen=4)
    assert np.load(folder / "data/values.npy").tolist() == [0, 1, 26, 25]


def test_rows_held_out_for_evaluation_are_announced_and_not_calibrated_on(project):
    for name in ("train", "test"):
        (project / f"corpus/{name}.txt").rename(project / f"corpus/{len(name)}.txt")
    with pytest.warns(DataWarning, match="held out"):
        texts = [loader_data.documents(CORPUS, role).text(0) for role in ("train", "eval")]
    assert sorted(texts) == sorted(path.read_text() for path in project.glob("corpus/*"))
    assert len(loader_data.documents(CORPUS | {"eval_split": None, "documents": "rows"})) == 2


def test_chat_rows_go_through_the_template():
    tokenizer = AutoTokenizer.from_pretrained("model", add_bos_token=True)
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    chats = [[{"role": "user", "content": prose(5, seed)}] for seed in range(2)]
    tokens = loader_data.tokens(chats, tokenizer, **{"dataset.documents": "rows"})
    assert [tokens[row].tolist() for row in range(2)] == [
        tokenizer.apply_chat_template(chat, return_dict=False) for chat in chats
    ]


def test_perplexity_equals_the_plain_loop_in_memory_and_by_name(project):
    model, tokenizer = load("model")
    ids = tokenizer((project / "corpus/test.txt").read_text(), return_tensors="pt").input_ids[0]
    windows = ids[: len(ids) // 32 * 32].view(-1, 32)
    expected = math.exp(model(windows, labels=windows).loss.item())
    for result in (stages.perplexity(model, tokenizer, CORPUS), stages.perplexity("model", dataset=CORPUS)):
        assert result.perplexity == pytest.approx(expected, rel=1e-5)
        assert result.tokens_scored == len(result.nll) == len(windows) * 31
        assert (result.settings["protocol"], result.settings["seqlen"]) == ("gptq", 32)


def test_words_and_bytes_are_counted_before_detokenizing(project):
    text = " = Ab = \n é c @-@ d . \n"
    (project / "corpus/test.txt").write_text(text, "utf-8")
    result = stages.perplexity("model", dataset=CORPUS | {"detokenizer": "wikitext"}, protocol="lm_eval")
    assert (result.words_scored, result.bytes_scored) == (10, 24)
    assert result.word_perplexity == pytest.approx(math.exp(result.nll.sum() / 10), rel=1e-5)


@pytest.mark.parametrize("protocol", ["sliding", "llama_cpp", "glm", "lambada", "lambada_strict", "lambada_last_token"])
def test_figures_do_not_depend_on_batch_size(protocol):
    model, tokenizer = load("model")
    texts = [prose(10 + seed, seed) for seed in range(6)]
    one, many = (stages.perplexity(model, tokenizer, texts, protocol=protocol, batch_size=size) for size in (1, 5))
    assert one.metrics == pytest.approx(many.metrics, rel=1e-4)


def test_a_reference_in_memory_runs_once_until_it_changes(steps, tmp_path):
    (reference, tokenizer), candidate = load("model"), load("sibling")[0]
    results = [stages.perplexity(model, tokenizer, CORPUS, reference=reference) for model in (candidate, reference)]
    assert steps().count("reference") == 1
    assert results[0].perplexity_ratio == pytest.approx(results[0].perplexity / results[1].perplexity, rel=1e-5)
    assert "sibling" in stages.write_report(results, tmp_path / "report").read_text("utf-8")
    reference.load_state_dict(candidate.state_dict())
    assert stages.perplexity(candidate, tokenizer, CORPUS, reference=reference).top1_agreement == 1


@pytest.mark.parametrize(
    "given, message",
    [
        ({"seqlen": 64}, "context of 32"),
        ({"dataset": ["a b"]}, "no window to score"),
        ({"dataset": "pajama"}, "calibration only"),
        ({"protocl": "gptq"}, "Did you mean protocol"),
    ],
)
def test_a_mistake_is_named(given, message):
    with pytest.raises(UserError, match=message):
        stages.perplexity("model", **{"dataset": CORPUS} | given)


@pytest.mark.filterwarnings("error::stages.messages.DataWarning")
def test_one_file_gives_a_warning_once_it_serves_both_roles():
    dataset = {"name": "files", "path": "corpus/test.txt"}
    stages.perplexity("model", dataset=dataset)
    for work in (
        lambda: stages.calibration(dataset, "model", 2, 8),
        lambda: stages.perplexity("model", dataset=dataset),
    ):
        with pytest.warns(DataWarning, match="both for calibration and for evaluation"):
            work()


def test_packing_reports_what_it_dropped(project):
    (project / "corpus/train.txt").write_text("x y\nz\nx y z\n")  # 3, 1 and 5 tokens
    folder = stages.build(
        "chunk", dataset=CORPUS | {"lines": True}, model="model", seqlen=5, eos_between=True, role="train"
    )
    counts = json.loads((folder / "manifest.json").read_text())["counts"]
    assert (counts["windows"], counts["tokens_dropped"]) == (2, 2)
    assert np.flatnonzero(np.load(folder / "data/values.npy") == 0).tolist() == [3, 5, 11]


def test_a_caller_s_hydra_app_directory_and_logging_are_left_alone(project):
    import hydra

    (project / "app").mkdir()
    (project / "app/own.yaml").write_text("data: {name: files, path: corpus}\n")
    (project / "params.yaml").write_text("not: [valid")
    handlers = list(logging.root.handlers)
    with hydra.initialize_config_dir(str(project / "app"), version_base=None):
        assert stages.calibration(hydra.compose("own").data, "model", 2, 8).shape == (2, 8)
        assert hydra.compose("own").data.path == "corpus"
    assert (os.getcwd(), logging.root.handlers) == (str(project), handlers)
