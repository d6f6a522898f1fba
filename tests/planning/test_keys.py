"""Every key of the schema either changes a definition and its result, or is declared not to and loads no model."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import transformers  # noqa: F401 (so that the loopback hub finds its client)
from tokenizers import normalizers

from stages import UserError, build
from stages.cli.init import init
from stages.config.overrides import from_python
from stages.config.schema import KEYS
from stages.export.training import ChunkDataset
from stages.run.arguments import request_from
from stages.util.keys import Kind
from tests.corpus.hub import Hub
from tests.pipeline.tasks import OWN_TASK, reuse_index_of_tasks
from tests.projects import FREE_TEXT, contents, perplexity_in, prose, run_here, words_of, write_custom_model
from tests.scoring import ggufs
from tests.tokens.slow_toys import write_fast_twin, write_llama

pytestmark = pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")

FILES = {"name": "files", "path": "corpus"}
ROWS = {"name": "files", "path": "rows"}
HUB = {"name": "hub", "id": "team/text"}
WIKITEXT = {"name": "wikitext2"}
TASK = {"name": "task", "task": "mine", "include_path": "tasks"}
PROMPTS = {"dataset": {"path": "short-chat.jsonl"}, "model": "chat", "protocol": "chat"}
HELD_OUT = {"name": "files", "path": "rows/train.jsonl", "eval_split": "validation", "validation_share": 0.25}

# For each key of a dataset: the dataset to start from, the key's new value, and any other settings.
DATASET_CASES = {
    "name": (FILES, "mine"),
    "source": (WIKITEXT, "ptb"),
    "split": (FILES, "test"),
    "eval_split": (FILES, "train"),
    "path": (FILES, "rows"),
    "id": (HUB, "team/other"),
    "subset": (HUB, "second"),
    "revision": (HUB, "a" * 40),
    "text_field": (ROWS, "body"),
    "task": (TASK, "other", {"reference": "sibling"}),
    "shots": (TASK, 1, {"reference": "sibling"}),
    "include_path": (TASK, "other-tasks", {"reference": "sibling"}),
    "lines": ({"name": "files", "path": "ptb/ptb.test.txt"}, True),
    "validation_share": (HELD_OUT, 0.5),
    "split_seed": (HELD_OUT, 1),
    "split_by_content": (HELD_OUT | {"validation_share": 0.5}, True),
    "splits_from_names": (ROWS | {"validation_share": 0.2}, False),
    "domain": (ROWS, "file"),
    "line_format": (WIKITEXT, "plain", {"protocol": "lm_eval"}),
    "documents": (ROWS, "rows"),
    "separator": (ROWS, " "),
    "detokenizer": (WIKITEXT, "wikitext"),
    "detokenize_by": (WIKITEXT | {"detokenizer": "wikitext"}, "text"),
    "encoding": (FILES, "text8"),
    "sampler": (FILES, "chunks"),
    "train_rows": (ROWS, 3),
    "validation_samples": (FILES | {"sampler": "split_stream"}, 2),
    "slow_tokenizer": (FILES, True, {"model": "llama"}),
    "defer": (ROWS | {"sampler": "documents", "eval_draws": 3}, True),
    "protocol": (FILES, "sliding"),
    "eval_rows": (ROWS, 2),
    "eval_draws": (ROWS, 2),
    "eval_windows": (FILES, 2),
    "sources": ({"name": "mixture", "sources": {"wikitext2": 1, "ptb": 1}}, {"wikitext2": 1, "ptb_new": 3}),
    "tokens": ({"name": "mixture", "sources": {"wikitext2": 1, "ptb": 1}}, 100),
}
# For each other key: the settings to start from, and the key's new value.
CASES = {
    "dataset": ({"dataset": "wikitext2"}, "ptb"),
    "eval_dataset": ({}, "wikitext2"),
    "protocol": ({}, "sliding"),
    "recipe": ({"dataset": WIKITEXT, "model": "llama"}, "spinquant"),
    "slow_tokenizer": ({"model": "llama"}, True),
    "tokenizer_json": ({"model": "edited", "rebuilt_tokenizer": True}, True),
    "rebuilt_tokenizer": ({"model": "edited"}, True),
    "no_legacy": ({"model": "legacy", "slow_tokenizer": True}, True),
    "sample_seqlen": ({}, 16),
    "whole_context": ({"protocol.seqlen": 16}, True),
    "model": ({}, "sibling"),
    "revision": ({"model": "team/model"}, "b" * 40),
    "trust_remote_code": ({"model": "custom"}, True),
    "tokenizer": ({"model": "bare", "tokenizer": "model"}, "stranger"),
    "specials_as_text": ({"dataset": ROWS}, True),
    "chat_template_kwargs": ({"dataset": {"path": "chat.jsonl"}, "model": "chat"}, {"mark": "a b"}),
    "replies": (PROMPTS, "sampled"),
    "reply_tokens": (PROMPTS | {"replies": "sampled"}, 3),
    "as_originals": ({"dataset": {"path": "rendered.txt"}, "model": "llama"}, True),
    "seqlen": ({}, 16),
    "stride": ({"protocol": "sliding"}, 4),
    "nsamples": ({}, 3),
    "seed": ({}, 1),
    "chunker": ({"dataset": ROWS}, "documents"),
    "eos_between": ({"dataset": ROWS}, True),
    "pad_id": ({"dataset": ROWS, "chunker": "documents"}, 5),
    "pad_to": ({}, 40),
    "bos": ({}, "window"),
    "limit": ({}, 2),
    "budget": ({}, 100),
    "name": ({}, "mine"),
    "tags": ({}, {"bits": 4}),
    "size_bytes": ({}, 1000),
    "reference": ({"reference": "model"}, "sibling"),
    "reference_revision": ({"reference": "team/model"}, "b" * 40),
    "dtype": ({}, "bfloat16"),
    "reference_dtype": ({"reference": "sibling"}, "bfloat16"),
    "logits": ({"dtype": "bfloat16"}, "model"),
    "engine": ({"model": "model.gguf", "tokenizer": "original", "engine": "transformers"}, "llama_server"),
    "kv_cache": ({"model": "model.gguf", "tokenizer": "original", "engine": "llama_server"}, "bf16"),
    "ubatch": ({"model": "model.gguf", "tokenizer": "original", "engine": "llama_cpp"}, 1),
    "max_memory": ({}, "1GB"),
    "gpu_layers": ({}, 1),
    "cpu_moe": ({}, 1),
    "role": ({}, "eval"),
    "device": ({}, "cpu"),
    "batch_size": ({}, 3),
    "workers": ({}, 1),
    "executor": ({}, "ray"),
    "pull": ({}, True),
    "protocol.name": ({}, "mine"),
    "protocol.windows": ({}, "rolling"),
    "protocol.documents": ({"dataset": ROWS}, "rows"),
    "protocol.detokenize": ({"dataset": WIKITEXT}, True),
    "protocol.drop_final_newline": ({"dataset": WIKITEXT, "protocol": "lm_eval"}, True),
    "protocol.passage": ({"dataset": ROWS, "protocol": "lambada"}, "last_token"),
    "protocol.accuracy": ({}, "accuracy"),
    "protocol.words": ({}, "glm"),
    "protocol.seqlen": ({}, 16),
    "protocol.stride": ({"protocol": "sliding"}, 4),
    "protocol.bos": ({}, "window"),
    "protocol.specials_as_text": ({"dataset": ROWS}, True),
}
for name, (dataset, value, *others) in DATASET_CASES.items():
    CASES[f"dataset.{name}"] = ({"dataset": dataset, **dict(*others)}, value)
    CASES[f"eval_dataset.{name}"] = ({"eval_dataset": dataset, **dict(*others)}, value)

OF_ALLOCATION = ("weighting", "target_size", "target_format", "types", "keep_stock")  # see tests/allocation/
# Only calibration reads these. Evaluation refuses text8's symbols.
CALIBRATION_ONLY = [name for name, key in KEYS.items() if key.rules.role == "train"] + ["dataset.encoding"]
REFUSED = {"eval_dataset.encoding": "needs the model's own tokenizer"}
# Cases that suit only the other stage, each with the start of its refusal.
OTHER_REFUSALS = {
    **{(key, "sample"): "Every prompt is also one of the evaluation's" for key in ("replies", "reply_tokens")},
    ("dataset.id", "sample"): "team/other has no train split",
    ("dataset.subset", "sample"): "team/text:second has no train split",
    ("dataset.revision", "sample"): "team/text has no train split",
    **{(f"{group}.encoding", "evaluate"): "Scoring needs the model's own" for group in ("dataset", "eval_dataset")},
}


def json_lines(seeds):
    rows = ({"text": f"{prose(20 + seed, seed)} <e> last", "body": prose(30, -seed - 1)} for seed in seeds)
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.fixture(scope="module")
def study(pristine, tmp_path_factory):
    """One project for all cases, so that they share what they start from."""
    root = tmp_path_factory.mktemp("keys") / "project"
    shutil.copytree(pristine, root)
    init(root)
    shutil.copytree(root / "model", root / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    write_custom_model(root / "custom")
    ggufs.convert(ggufs.write_llama(root / "original"), root / "model.gguf", "Q8_0")
    write_llama(root / "legacy", legacy=True, add_prefix_space=None)
    write_fast_twin(write_llama(root / "llama", legacy=False, add_prefix_space=None))
    # With add_prefix_space set, transformers builds the tokenizer anew and ignores this edit.
    write_fast_twin(write_llama(root / "edited", add_prefix_space=True), normalizers.Replace("a", "b"))
    files = {"rows/train.jsonl": json_lines(range(8)), "rows/test.jsonl": json_lines(range(8, 14))}
    files["chat.jsonl"] = json.dumps({"messages": [{"role": "user", "content": prose(99)}]}).encode()
    files["rendered.txt"] = f"<s>{prose(99)}".encode()
    files["short-chat.jsonl"] = json.dumps({"prompt": "abc", "completion": "def ghi"}).encode()
    questions = (
        {"context": prose(1, n), "choices": [prose(1, 40 + n), prose(1, 80 + n)], "label": 0} for n in range(40)
    )
    files["questions.jsonl"] = "".join(json.dumps(row) + "\n" for row in questions).encode()
    for path, prompt in (("tasks/mine", "{{context}}"), ("tasks/other", "e {{context}}"), ("other-tasks/mine", "f")):
        data = {"dataset_kwargs": {"data_files": {"test": str(root / "questions.jsonl")}}}
        task = OWN_TASK | data | {"task": path.rpartition("/")[2], "training_split": None, "doc_to_text": prompt}
        files[f"{path}.yaml"] = json.dumps(task).encode()
    shutil.copytree(root / "model", root / "chat")
    (root / "chat/chat_template.jinja").write_text("{{ mark }}{% for one in messages %}{{ one.content }}:{% endfor %}")
    for split in ("train", "valid", "test"):
        files[f"wikitext-2-raw/wiki.{split}.raw"] = b"".join(FREE_TEXT.read_bytes().splitlines(keepends=True)[:9])
        files[f"ptb/ptb.{split}.txt"] = "".join(f" {prose(30, seed)} \n" for seed in range(4)).encode()
    for name, content in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(content)
    with (root / ".dvc/config").open("a") as file:
        file.write(f"['remote \"team\"']\nurl = {root.parent / 'remote'}\n")
    (root / ".dvc/config.local").write_text("[core]\nremote = team\n")

    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        hub.use(patch, root.parent / "hub")
        reuse_index_of_tasks(patch)
        hub.add("team/text", {"test.jsonl": json_lines(range(20, 24))}, commit="a" * 40)
        hub.add("team/text", {"test.jsonl": json_lines(range(4)), "second/test.jsonl": json_lines(range(4, 8))})
        hub.add("team/other", {"test.jsonl": json_lines(range(30, 34))})
        for name, commit in (("sibling", "b" * 40), ("model", "c" * 40)):
            hub.add("team/model", {str(path): data for path, data in contents(root / name).items()}, commit=commit)
        patch.chdir(root)
        patch.setenv("LMSTAGES_HOME", str(root))
        patch.setenv("LMSTAGES_DATA", str(root))
        yield root


def definition_in(folder):
    return json.loads((folder / "manifest.json").read_text())["counts"]["definition"]


def make(stage, settings):
    """As if the settings stood in params.yaml, which serves all stages."""
    return request_from(settings).make(stage)[-1].folder


def evaluation(settings):
    folder = make("evaluate", settings)
    metrics = json.loads((folder / "metrics.json").read_text())
    return definition_in(folder), [metrics, (folder / "domains.json").exists()]


def calibration(settings):
    folder = make("sample", settings)
    result = [np.load(path).tolist() for path in sorted(folder.glob("*_ids.npy"))]
    chunks = ChunkDataset(make("chunk", settings | {"role": "train"}))
    result.append(chunks[len(chunks) - 1]["input_ids"].tolist())
    return definition_in(folder), result


def before_and_after(key):
    start, value = CASES[key]
    settings = {"dataset": FILES, "model": "model", "nsamples": 4} | start
    if key.endswith("dataset.name"):  # a mapping's `name` would choose another file of conf/
        return settings, settings | {key: value, key.removesuffix(".name"): FILES}
    return settings, settings | {key: value}


def skip_without_llama_server(key):
    if key in ("engine", "kv_cache", "ubatch") and not shutil.which("llama-server"):
        pytest.skip("needs llama-server on the PATH")


def test_every_key_has_a_case():
    assert {*CASES, *OF_ALLOCATION} == set(KEYS)


@pytest.mark.parametrize("key", [key for key in CASES if KEYS[key].rules.kind is Kind.DEFINING and key not in REFUSED])
def test_a_defining_key_changes_the_definition_and_the_result(study, key, steps):
    skip_without_llama_server(key)
    before, after = before_and_after(key)
    if key.startswith("eval_dataset.") and key in CALIBRATION_ONLY:  # the same mapping may be given for both roles
        assert evaluation(before) == evaluation(after) and steps().count("score") <= 1
        return
    measure = calibration if key in CALIBRATION_ONLY else evaluation
    (old_definition, old_result), (new_definition, new_result) = measure(before), measure(after)
    assert new_result != old_result
    if key == "as_originals":  # its effect shows in the digest of the scored tokens
        return
    if key == "dataset.tokens":  # it changes only the chunks, and a mixture's samples do not come from those
        return
    labels = ("dataset", "split", "protocol", "reference", "recipe")
    assert [name for name in new_definition if name not in labels and new_definition[name] != old_definition.get(name)]


@pytest.mark.parametrize("key", [key for key in KEYS if KEYS[key].rules.kind is not Kind.DEFINING])
def test_a_label_or_a_way_of_running_loads_no_model(study, key, steps):
    before, after = before_and_after(key)
    old_definition, old_metrics = evaluation(before | {"reference": "sibling"})
    steps()
    new_definition, new_metrics = evaluation(after | {"reference": "sibling"})
    assert not {"score", "reference"} & set(steps()) and new_metrics == old_metrics
    changed = {name: value for name, value in new_definition.items() if value != old_definition[name]}
    assert list(changed.values()) == (["mine"] if key.endswith(".name") else [])


@pytest.mark.parametrize("stage", ["sample", "evaluate"])
@pytest.mark.parametrize("key", [key for key in CASES if KEYS[key].rules.kind is Kind.DEFINING])
def test_a_given_key_changes_its_request_or_is_refused(study, key, stage):
    before, after = before_and_after(key)
    skip_without_llama_server(key)

    def outcome(params, given):
        folder = replace(request_from(given), params=from_python(params), is_strict=True).make(stage)[-1].folder
        return [np.load(path).tolist() for path in sorted(folder.glob("*.npy"))], definition_in(folder)

    try:
        changed = outcome(before, {key: after[key]})
    except UserError as refusal:
        assert str(refusal).startswith(OTHER_REFUSALS.get((key, stage), f"{stage} would ignore {key}:"))
        return
    # The model lends a sample only its tokenizer, and a dataset's splits decide what is held out of each other.
    may_be_alike = ("model", "revision", "trust_remote_code", "dataset.eval_split") if stage == "sample" else ()
    is_as_before = after[key] == KEYS[key].default or (key, stage) == ("whole_context", "sample")
    assert changed != outcome(before, {}) or key in may_be_alike or is_as_before


@pytest.mark.parametrize(
    ("stage", "given", "reason"),
    [
        ("evaluate", {"dataset.split": "test"}, "you may mean dataset.eval_split"),
        ("evaluate", {"stride": 4}, "needs a protocol that overlaps"),
        ("evaluate", {"engine": "transformers"}, "for GGUF files"),
        ("evaluate", {"revision": "v2"}, "not on the hub"),
        ("evaluate", {"reference_revision": "v2"}, "needs a reference"),
        ("evaluate", {"no_legacy": True}, "slow_tokenizer=true"),
        ("evaluate", {"eval_dataset": "wikitext2", "dataset.eval_rows": 2}, "you may mean eval_dataset.eval_rows"),
        ("evaluate", {"protocol": "documents", "dataset.eval_windows": 2}, "no documents of its own"),
        ("evaluate", {"protocol": "documents", "dataset.separator": " "}, "kept apart"),
        ("evaluate", {"dataset.validation_share": 0.5}, "no rows are held out"),
        ("evaluate", {"chat_template_kwargs": {"mark": 1}}, "not conversations"),
        ("evaluate", {"dataset.path": "rows", "dataset.lines": True}, "hold records"),
        ("evaluate", {"role": "train"}, "belongs to the eval branch"),
        ("sample", {"device": "cuda"}, "for evaluation"),
        ("sample", {"tags": {"bits": 4}}, "for evaluation"),
        ("sample", {"pad_to": 64}, "trained on"),
        ("tokenize", {"seqlen": 16}, "first read by chunk"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused_with_the_reason(study, stage, given, reason, steps):
    with pytest.raises(UserError, match=f"{stage} would ignore .*{reason}"):
        build(stage, **{"dataset.path": "corpus", "model": "model"} | given)
    assert "score" not in steps()


def test_a_result_s_command_leaves_out_what_only_params_yaml_could_say(study):
    unread = {"stride": 4, "engine": "transformers", "dataset.split_seed": 3, "chat_template_kwargs": {"mark": 1}}
    request = request_from({"dataset.path": "corpus", "model": "model", "revision": "v2"} | unread)
    (output,) = request.make("evaluate")
    assert perplexity_in(run_here("evaluate", *words_of(output.result.command))) == output.result.perplexity


@pytest.mark.parametrize("key", REFUSED)
def test_a_key_that_evaluation_cannot_take_is_refused(study, key):
    with pytest.raises(ValueError, match=REFUSED[key]):
        evaluation(before_and_after(key)[1])
