"""A stage of the user's in the shipped graph: it makes the model that is scored, or the corpus."""

import json
import sys
from pathlib import Path

import pytest
import yaml

import stages
from tests.cli.test_dvc import commit, computed, dvc
from tests.projects import perplexities, perplexity_in, ran, run_here, shell

QUANTIZE = """
import shutil, sys
import numpy as np
from safetensors.numpy import load_file, save_file

bits = int(sys.argv[1])
if bits < 1:
    sys.exit("too few bits")
assert np.load("out/sample/input_ids.npy").shape == (4, 32)
shutil.copytree("model", "models/q", ignore=shutil.ignore_patterns("token*"))
weights = {name: np.round(one * 2**bits) / 2**bits for name, one in load_file("model/model.safetensors").items()}
save_file(weights, "models/q/model.safetensors", {"format": "pt"})
"""
PARAMS = "dataset: {name: files, path: corpus}\nmodel: models/q\nreference: model\nquant: {bits: 4}\ntags: {bits: 4}\n"


def add_stage(name, entry, **more_deps):
    graph = yaml.safe_load(Path("dvc.yaml").read_text())
    graph["stages"][name] = entry
    for stage, path in more_deps.items():
        graph["stages"][stage].get("do", graph["stages"][stage])["deps"].append(path)
    Path("dvc.yaml").write_text(yaml.safe_dump(graph, sort_keys=False))


def add_quantizer(**more_deps):
    Path("quantize.py").write_text(QUANTIZE)
    Path("params.yaml").write_text(PARAMS)
    entry = {"cmd": f"{sys.executable} quantize.py ${{quant.bits}}", "outs": ["models/q"]}
    add_stage("quantize", entry | {"deps": ["quantize.py", "out/sample/input_ids.npy"]}, **more_deps)


def set_bits(bits):
    Path("params.yaml").write_text(PARAMS.replace("4", str(bits)))


def scored_directly():
    result = stages.perplexity("models/q", "model", {"path": "corpus"}, reference="model", name="direct")
    result.remove()
    return result


def test_one_repro_draws_quantizes_and_scores_and_other_bits_give_the_new_weights(project):
    add_quantizer(score="models/q")
    order = computed(dvc("repro"))
    assert order.index("sample") < order.index("quantize") < order.index("score") and order[-1] == "report"
    four = scored_directly()
    assert perplexity_in(project / "out/evaluate") == four.perplexity and four.kl_divergence > 0

    set_bits(2)
    assert computed(dvc("repro")) == ["quantize", "score", "evaluate", "report"]
    two = scored_directly()
    assert perplexity_in(project / "out/evaluate") == two.perplexity != four.perplexity
    kept = {one.tags["bits"]: one.weights for one in stages.results()}
    assert kept == {4: four.weights, 2: two.weights}

    set_bits(0)  # the quantizer fails
    dvc("repro", succeeds=False)
    assert [one.tags["bits"] for one in stages.results(superseded=True)] == [4, 2]

    set_bits(4)
    assert computed(dvc("repro")) == [] and perplexity_in(project / "out/evaluate") == four.perplexity
    assert list(perplexities(project / "out/report")["models/q"].values()) == [four.perplexity]


def test_experiments_run_in_a_temporary_folder_and_from_the_queue(project):
    add_quantizer(score="models/q")
    commit()  # as a fresh clone has it: no output, and no dvc.lock
    dvc("exp", "run", "--temp", "--name", "w3", "-S", "quant.bits=3")
    shell(sys.executable, "-m", "dvc", "exp", "run", "--queue", "--name", "w2", "-S", "quant.bits=2")
    shell(sys.executable, "-m", "dvc", "exp", "run", "--run-all")
    rows = dvc("exp", "show", "--csv").stdout.splitlines()
    columns = rows[0].split(",")
    divergence = {row.split(",")[0]: row.split(",")[columns.index("kl_divergence")] for row in rows[1:] if row}
    assert 0 < float(divergence["w3"]) < float(divergence["w2"])
    metrics = [name for name in columns if name.startswith(("kl_", "perplexity", "top1", "tokens_", "loss"))]
    assert metrics == ["kl_divergence", "perplexity", "top1_agreement"]


def test_a_missing_dependency_is_named_with_its_line(project):
    add_quantizer()
    assert "Add this line to the deps of `score`:\n      - models/q" in dvc("repro", succeeds=False).stderr


def test_a_made_model_needs_a_reference_or_a_tokenizer(project):
    add_quantizer(score="models/q")
    Path("params.yaml").write_text(PARAMS.replace("reference: model\n", ""))
    assert "set `reference` or `tokenizer`" in " ".join(dvc("repro", succeeds=False).stderr.split())


def test_only_a_key_that_dvc_yaml_refers_to_is_the_user_s(project):
    add_quantizer(score="models/q")
    assert run_here("sample").exists()
    Path("params.yaml").write_text(PARAMS + "nsample: 2\n")
    with pytest.raises(SystemExit, match="nsamples"):
        run_here("sample")


def test_a_corpus_that_a_stage_makes_is_read_after_that_stage(project):
    Path("params.yaml").write_text("dataset: {name: files, path: clean}\nmodel: model\nkeep: 1500\n")
    script = "mkdir clean && head -c ${keep} corpus/train.txt > clean/train.txt && cp corpus/test.txt clean"
    add_stage("clean", {"cmd": script, "deps": ["corpus"], "outs": ["clean"]}, download="clean")
    dvc("repro")
    tokens = json.loads(Path("out/train/tokenize/manifest.json").read_text())["counts"]["tokens"]

    Path("params.yaml").write_text(Path("params.yaml").read_text().replace("1500", "3000"))
    done = dvc("repro")
    assert json.loads(Path("out/train/tokenize/manifest.json").read_text())["counts"]["tokens"] > 1.5 * tokens
    assert "sample" in ran(done.stderr) and "score" not in ran(done.stderr)
