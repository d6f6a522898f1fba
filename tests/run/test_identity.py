"""All that changes a figure is in its key and its definition, nothing else is, and no figure takes another's name."""

import copy
import json
import os
import re
import shutil
import time
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import stages
from stages import build
from stages.messages import UserError
from stages.models import folder as model_folder
from stages.util import libraries
from tests.corpus.hub import Hub
from tests.projects import (
    commands_in,
    contents,
    edit_json,
    perplexities,
    perplexity_in,
    prose,
    run_here,
    words_of,
    write_corpus,
    write_model,
)

pytestmark = pytest.mark.usefixtures("project", "no_charts")
CORPUS = {"name": "files", "path": "corpus"}


def report():
    return run_here("report")


def test_a_setting_or_an_edited_protocol_gets_a_column_that_names_it(settings):
    build("evaluate", **settings)
    build("evaluate", **settings | {"model": "sibling", "dataset.eval_windows": 2})
    Path("conf/protocol/gptq.yaml").write_text("windows: rolling\n")
    build("evaluate", **settings)
    table = perplexities(report())
    assert len(table["model"]) == 2 and not table["model"].keys() & table["sibling"].keys()
    assert "eval_windows=2" in next(iter(table["sibling"])) and any(
        "windows=rolling" in name for name in table["model"]
    )


def test_renaming_a_reference_or_a_corpus_runs_no_model_and_repeats_no_figure(settings, steps):
    build("evaluate", **settings, reference="sibling")
    os.rename("sibling", "original")
    os.rename("corpus", "text")
    steps()
    build("evaluate", **settings | {"dataset.path": "text"}, reference="original")
    assert steps() == ["evaluate"]
    folder = report()
    assert [len(row) for row in perplexities(folder).values()] == [1, 1]
    of_reference, of_model = commands_in(folder)
    assert "model=original" in of_reference and "reference=original" in of_model


def test_a_null_row_a_chat_template_or_a_padding_token_runs_no_model(settings, steps):
    Path("corpus/test.txt").unlink()
    Path("corpus/test.jsonl").write_text(json.dumps({"text": prose(200)}) + "\n")
    build("evaluate", **settings)
    Path("corpus/test.jsonl").write_text(json.dumps({"text": prose(200)}) + "\n{}\n")
    edit_json("model/tokenizer_config.json", chat_template="{{ messages }}", pad_token="<e>")
    edit_json("model/generation_config.json", max_length=7)
    steps()
    with pytest.warns(UserWarning, match="null or missing: 1"):
        build("evaluate", **settings)
    assert "score" not in steps()


@pytest.mark.parametrize("stage, name", [("sample", "input_ids.npy"), ("evaluate", "targets.npy")])
def test_split_special_tokens_gives_a_deferred_corpus_its_own_tokens(stage, name, settings):
    for split in ("train", "test"):
        Path(f"corpus/{split}.txt").write_text("a <e> " * 40)
    shutil.copytree("model", "splitting")
    edit_json("splitting/tokenizer_config.json", split_special_tokens=True)
    settings |= {"dataset.sampler": "documents"} if stage == "sample" else {"dataset.eval_draws": 2}
    settings |= {"dataset.defer": True}
    first, second = (build(stage, **settings | {"model": model}) for model in ("model", "splitting"))
    assert (first / name).read_bytes() != (second / name).read_bytes()
    definitions = [json.loads((one / "manifest.json").read_text())["counts"]["definition"] for one in (first, second)]
    assert definitions[0]["tokenizer"] != definitions[1]["tokenizer"]


def test_another_transformers_freezes_the_tokenizer_again_and_reruns_no_more(settings, steps, monkeypatch):
    time.sleep(0.05)  # so that the request leaves a memo
    build("evaluate", **settings)
    before = build("evaluate", **settings)
    installed = libraries.library_version
    monkeypatch.setattr(
        libraries, "library_version", lambda name: "5.0.0" if name == "transformers" else installed(name)
    )
    steps()
    assert build("evaluate", **settings) == before and steps() == ["tokenizer"]


def test_files_that_loading_does_not_read_are_no_inputs(settings, steps, during_scoring):
    during_scoring(lambda: Path("model/eval.log").write_text("a line"))
    before = build("evaluate", **settings)
    for name in ("ppl.json", "quantize.py", "optimizer.pt", "calibration.safetensors", "pytorch_model.bin", "a.txt"):
        Path("model", name).write_text("{}")
    steps()
    assert build("evaluate", **settings) == before and steps() == []


def test_every_shard_is_an_input_and_one_that_changes_meanwhile_is_named(settings, during_scoring):
    for source, target in (("model", "sharded"), ("sibling", "other")):
        AutoModelForCausalLM.from_pretrained(source).save_pretrained(target, max_shard_size="15KB")
    settings |= {"model": "sharded", "tokenizer": "model"}
    before, shard = build("evaluate", **settings), sorted(Path("sharded").glob("model-*"))[-1].name
    shutil.copy(f"other/{shard}", "sharded")
    assert perplexity_in(build("evaluate", **settings)) != perplexity_in(before)
    during_scoring(lambda: edit_json("sharded/config.json", use_cache=False))
    with pytest.raises(UserError, match="sharded/config.json changed while score was reading it"):
        build("evaluate", **settings, seqlen=8)


def test_a_report_s_command_gives_its_figure_whatever_the_reader_s_configuration(settings):
    Path("conf/protocol/mine.yaml").write_text("windows: sliding\nstride: 8\n")
    Path("conf/dataset/mine.yaml").write_text("source: files\npath: corpus\neval_windows: 3\n")
    Path("conf/protocol/lm_eval.yaml").write_text("windows: rolling\nbos: window\n")
    requests = [settings, {"model": "model", "dataset": "mine", "protocol": "mine"}, settings | {"protocol": "lm_eval"}]
    folders = {build("evaluate", **request) for request in requests}
    commands = commands_in(report())

    Path("params.yaml").write_text("limit: 2\ndataset: ptb\nreference: sibling\nprotocol.bos: none\n")
    shutil.rmtree("conf/dataset")
    Path("conf/protocol/gptq.yaml").write_text("windows: second_half\n")
    Path("conf/config.yaml").write_text("dtype: bfloat16\n")
    assert {run_here("evaluate", *words_of(command)) for command in commands} == folders


def test_a_figure_that_needs_an_object_shows_a_call_that_repeats_it(settings):
    tokenizer = AutoTokenizer.from_pretrained("model", add_bos_token=True)
    folder = build("evaluate", **settings, tokenizer=tokenizer)
    call = (report() / "table.txt").read_text().splitlines()[-1]
    assert eval(call, {"stages": stages, "tokenizer": tokenizer}) == folder

    names = {"stages": stages, "model": AutoModelForCausalLM.from_pretrained("model"), "dataset": [prose(99)]}
    result = stages.perplexity(names["model"], "model", names["dataset"], **{"protocol.bos": "window"})
    assert eval(result.command, names).metrics == result.metrics


def test_another_bos_token_is_in_the_definition_and_gets_its_own_row(settings):
    edit_json("model/tokenizer_config.json", pad_token="a")  # special already, so the backend stays the same
    build("evaluate", **settings, bos="window")
    edit_json("model/tokenizer_config.json", bos_token="a")
    build("evaluate", **settings, bos="window")
    assert list(perplexities(report())) == ["model (bos_id=0)", "model (bos_id=65)"]


def test_each_row_of_models_in_memory_is_one_model(tmp_path):
    tokenizer, model = AutoTokenizer.from_pretrained("model"), AutoModelForCausalLM.from_pretrained("model")
    Path("second.txt").write_text(prose(300, 5))
    results = []
    for scale in (1, 0.1, 30):  # one object, edited in place as a pruner would
        model.transformer.ln_f.weight.data.mul_(scale)
        results.append([stages.perplexity(model, tokenizer, {"path": path}) for path in ("corpus", "second.txt")])
    page = stages.write_report([result for pair in results for result in pair][:-1], tmp_path / "report")
    table = {label: list(row.values()) for label, row in perplexities(page.parent).items()}
    expected = [[result.perplexity for result in pair] for pair in results]
    assert table == {"model": expected[0], "model #2": expected[1], "model #3": expected[2][:1]}


def test_the_newest_weights_have_the_folder_s_name(settings):
    shutil.copytree("model", "first")
    first = perplexity_in(build("evaluate", **settings))
    build("evaluate", **settings, seqlen=8)
    shutil.copy("sibling/model.safetensors", "model")
    second = perplexity_in(build("evaluate", **settings))
    folder = report()
    (name, newest), (unreplaced, _), (replaced, older) = perplexities(folder).items()
    assert (name, list(newest.values()), list(older.values())) == ("model", [second], [first])
    assert unreplaced.startswith("model (earlier") and replaced.startswith("model (superseded")
    assert [command.startswith("# ") for command in sorted(commands_in(folder))] == [True, True, False]

    shutil.copy("first/model.safetensors", "model")  # a cache hit, but the newest again
    build("evaluate", **settings)
    assert first in perplexities(report())["model"].values()


def test_two_folders_with_equal_bytes_are_both_listed(settings, steps):
    shutil.copytree("model", "twin")
    for name in ("model", "twin", "./twin/"):
        build("evaluate", **settings | {"model": name})
    table = perplexities(report())
    assert list(table) == ["model", "twin"] and table["model"] == table["twin"] and steps().count("score") == 1


def test_two_references_with_one_name_are_told_apart(settings):
    for name in ("model", "sibling"):
        shutil.copytree(name, f"runs/{name}/best")
        build("evaluate", **settings, reference=f"runs/{name}/best")
    itself, other, compared = perplexities(report())
    assert itself == "model" and other.startswith("best (") and compared == f"model against {other}"


@pytest.mark.filterwarnings("ignore:The hub did not answer")
@pytest.mark.parametrize("remote", ["directory"], indirect=True)
def test_of_two_pulled_commits_of_a_branch_the_later_counts(settings, remote, tmp_path, monkeypatch):
    settings["model"], figures = "team/model", []
    with Hub() as hub:
        hub.use(monkeypatch, tmp_path / "hub")
        for name, commit in (("model", "f" * 40), ("sibling", "0" * 40)):
            hub.add("team/model", {str(path): data for path, data in contents(Path(name)).items()}, commit=commit)
            shutil.rmtree(".stages/asked", ignore_errors=True)  # as ten minutes later
            shutil.rmtree(".stages/memo", ignore_errors=True)
            figures.append(perplexity_in(build("evaluate", **settings)))
        build("evaluate", **settings, revision="f" * 40)  # as the older figure's command does
        run_here("cache", "push")
        hub.revisions.clear()
        hub.use(monkeypatch, tmp_path / "empty")
        for order in (1, -1):
            shutil.rmtree(".dvc/cache")
            shutil.rmtree(".stages")
            run_here("cache", "pull")
            for number, record in enumerate(sorted(Path(".dvc/cache").glob("runs/*/*/*"))[::order]):
                os.utime(record, (number, number))
            table = {label: list(row.values()) for label, row in perplexities(report()).items()}
            assert table == {"team/model": figures[1:], "team/model (superseded, ffffffff)": figures[:1]}
            assert perplexity_in(build("evaluate", **settings)) == figures[1]


def test_calibration_follows_the_project_s_conf(settings):
    Path("corpus/train.txt").write_text("a b\n" * 99)
    Path("conf/config.yaml").write_text("eos_between: true\nnsamples: 4\n")
    ids = stages.calibration(CORPUS | {"lines": True}, "model", 4, 32)
    sample = build("sample", **settings, **{"dataset.lines": True})
    assert torch.equal(ids, torch.cat(torch.load(sample / "samples.pt"))) and (ids == 0).any()


def test_the_report_warns_of_a_calibration_on_the_test_split(settings):
    build("evaluate", **settings)
    assert "13-grams" not in (report() / "table.txt").read_text()
    stages.calibration(CORPUS | {"split": "test"}, "model", 4, 32)
    assert "13-grams" in (report() / "table.txt").read_text()


def test_a_reference_with_a_hook_is_never_taken_from_the_cache():
    tokenizer, model = AutoTokenizer.from_pretrained("model"), AutoModelForCausalLM.from_pretrained("model")
    reference, start = copy.deepcopy(model), [99]

    def hook(_, inputs, output):
        return torch.cat([output[:, : start[0]], output[:, start[0] :] * 0], 1)

    def divergence():
        return stages.perplexity(model, tokenizer, CORPUS, reference=reference).kl_divergence

    assert divergence() < 1e-6
    reference.transformer.ln_f.register_forward_hook(hook)
    assert divergence() < 1e-6
    start[0] = 20
    assert divergence() > 0.01


def test_a_path_alone_means_files(settings):
    write_corpus(Path("second"))
    Path("second/train.txt").write_text(prose(300, 9))
    expected = build("sample", **settings | {"dataset.path": "second"})
    assert build("sample", dataset={"path": "second"}, model="model", nsamples=4) == expected
    Path("params.yaml").write_text("dataset: pydocs\ndataset.separator: x\nmodel: model\nnsamples: 4\n")
    assert run_here("sample", "dataset.path=second") == expected
    assert stages.perplexity("model", **{"dataset.path": "second"}).settings["dataset"] == "second"
    with pytest.raises(UserError, match="wikitext2 never reads dataset.path"):
        stages.perplexity("model", dataset="wikitext2", **{"dataset.path": "second"})


def test_a_limit_is_said_to_take_the_head_of_the_text(settings, capsys):
    for words, is_head in ((["limit=999"], False), (["dataset.eval_draws=4", "limit=2"], False), (["limit=2"], True)):
        run_here("evaluate", *words)
        assert ("no random sample" in capsys.readouterr().err) == is_head
        assert ("no random sample" in (report() / "table.txt").read_text()) == is_head
        capsys.readouterr()
    assert stages.perplexity("model", dataset=CORPUS | {"eval_windows": 2}).head_only


def test_the_project_s_conf_lies_over_the_package_s():
    Path("conf/protocol/mine.yaml").write_text("windows: rolling\n")
    Path("conf/protocol/sliding.yaml").unlink()
    shutil.rmtree("conf/dataset")
    assert stages.perplexity("model", dataset=CORPUS, protocol="sliding").settings["stride"] == 16
    assert stages.perplexity("model", dataset=[prose(50)], protocol="mine").settings["windows"] == "rolling"


def test_a_conf_that_reads_the_environment_is_read_again(settings, monkeypatch):
    Path("conf/config.yaml").write_text("seed: ${oc.env:STUDY_SEED}\n")
    time.sleep(0.05)
    folders = []
    for seed in "001":
        monkeypatch.setenv("STUDY_SEED", seed)
        folders.append(build("sample", **settings))
    assert folders[0] == folders[1] != folders[2]


def test_custom_code_and_the_files_that_it_opens_are_inputs():
    write_model(Path("custom"))
    edit_json("custom/config.json", auto_map={"AutoModelForCausalLM": "network.Model"})
    files = {
        "network.py": "from .layers import Head\n",
        "layers.py": "load('scales.npy')",
        "scales.npy": "",
        "a.py": "",
    }
    for name, text in files.items():
        Path("custom", name).write_text(text)
    assert model_folder.weights_files(Path("custom")) == sorted({*files, "config.json", "model.safetensors"} - {"a.py"})


@pytest.mark.newest
def test_every_tokenizer_file_that_transformers_names_is_an_input():
    sources = "".join(path.read_text("utf-8") for path in Path(transformers.__file__).parent.rglob("tokenization*.py"))
    tables = "".join(re.findall(r"^VOCAB_FILES_NAMES = \{.*?\}", sources, re.MULTILINE | re.DOTALL))
    names = set(re.findall(r': "([^"]+)"', tables))
    assert len(names) > 15
    assert [
        name for name in names - set(model_folder.TOKENIZER_FILES) if not model_folder.TOKENIZER_PATTERN.fullmatch(name)
    ] == []
