"""Users' data through the whole pipeline: tables in memory, ids, templates, and what the commands say of them."""

import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoTokenizer, BatchEncoding

import stages
from stages.compat.common import TokenizerWrapper
from stages.messages import DataWarning
from tests.corpus.hub import Hub
from tests.projects import prose, run_here
from tests.tokens.templates import TEMPLATES
from tests.tokens.test_replies import CONVERSATIONS

pytestmark = pytest.mark.usefixtures("work")


TEXTS = [prose(30, seed) for seed in range(4)]


def tokens_of(dataset, model="llama", **settings):
    folder = stages.build("tokenize", dataset=dataset, model=model, **{"dataset.documents": "rows"} | settings) / "data"
    return [row.tolist() for row in np.split(np.load(folder / "values.npy"), np.load(folder / "offsets.npy")[1:-1])]


def with_template(template):
    tokenizer = AutoTokenizer.from_pretrained("llama")
    tokenizer.chat_template = template
    return tokenizer


def test_tables_in_memory_give_their_rows():
    import datasets
    import pandas
    import pyarrow

    columns = {"id": [1, 2, 3, 4], "text": TEXTS}
    backwards = datasets.Dataset.from_dict({"text": TEXTS[::-1]}).select([3, 2, 1, 0]).with_format("numpy")
    for table in (pandas.DataFrame(columns), pandas.Series(TEXTS), pyarrow.table(columns), backwards):
        assert tokens_of(table) == tokens_of(TEXTS)
    both = datasets.DatasetDict(train=backwards, test=backwards.select([1]))
    assert (tokens_of(both), tokens_of(both, role="eval")) == (tokens_of(TEXTS), tokens_of(TEXTS[1:2]))


def test_ids_are_taken_as_they_are_after_a_check(monkeypatch):
    monkeypatch.setattr("stages.tokens.given_ids._BLOCK", 37)
    ids = [*tokens_of(TEXTS), [], [0, 319]]
    assert tokens_of([{"input_ids": row} for row in ids]) == ids
    as_ids, as_text = (stages.perplexity("llama", dataset=rows, protocol="documents") for rows in (ids[:4], TEXTS))
    assert_allclose(as_ids.nll, as_text.nll)
    assert as_ids.bits_per_byte == pytest.approx(as_text.bits_per_byte)
    assert stages.calibration(np.array([ids[0][:20]] * 2), "llama", 1, 8).shape == (1, 8)
    with pytest.raises(stages.UserError, match="the id 320, but the tokenizer has only 320"):
        tokens_of([[1, 320]])


def test_what_tokenizers_and_the_old_loaders_return_is_a_dataset():
    ids = torch.tensor([[5, 6, 7], [8, 9, 0]])
    padded = BatchEncoding({"input_ids": ids, "attention_mask": ids.sign()})
    assert tokens_of(padded) == [[5, 6, 7], [8, 9]]
    for one_row in (ids[0], ids[0].numpy(), [5, 6, 7], {"input_ids": [5, 6, 7]}, TokenizerWrapper(ids[:1])):
        assert tokens_of(one_row) == [[5, 6, 7]]
    batches = ids.split(1)
    for samples in (batches, [(one, -one) for one in batches], [{"input_ids": one} for one in batches]):
        assert tokens_of(samples) == ids.tolist()


def test_a_path_is_a_dataset():
    assert tokens_of(Path("corpus")) == tokens_of({"path": "corpus"})


@pytest.mark.filterwarnings("error:The chat template")
@pytest.mark.newest
def test_tools_reach_the_template_and_calibration_can_start_at_a_conversation_s_start():
    tokenizer = with_template(TEMPLATES["chatml"])
    expected = [
        tokenizer.apply_chat_template(one["messages"], tools=one.get("tools"), return_dict=False)
        for one in CONVERSATIONS
    ]
    assert tokens_of(CONVERSATIONS, tokenizer) == expected and "Tools:" in tokenizer.decode(expected[-1])
    samples = stages.calibration(CONVERSATIONS, tokenizer, 4, 150, **{"dataset.sampler": "shuffled_rows"})
    assert sorted(sample.tolist() for sample in samples) == sorted(ids[:150] for ids in expected)


def test_a_template_that_drops_something_is_reported_and_one_that_wants_parts_gets_them():
    dropping = with_template("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}")
    with pytest.raises(stages.UserError, match="leaves out system messages"):
        tokens_of(CONVERSATIONS, dropping)
    with pytest.warns(DataWarning) as caught:
        stages.build("detokenize", dataset=CONVERSATIONS, model=dropping, role="train", as_originals=True)
    said = " ".join(str(warning.message) for warning in caught)
    assert all(f"leaves out {what}" in said for what in ("the content of system messages", "tool calls", "the tools"))
    with pytest.warns(DataWarning, match="leaves out the reasoning"):
        tokens_of([[{"role": "assistant", "content": "Yes", "reasoning_content": "It must be"}]], dropping)
    parts = with_template("{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}")
    assert parts.decode(tokens_of(CONVERSATIONS[2:3], parts)[0]) == "Be a value.Aof a value"
    joining = with_template(
        "{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ '=' + c.function.arguments }}{% endfor %}{% endfor %}"
    )
    call = {"function": {"name": "look_up", "arguments": {"word": "object", "times": 2}}}
    calling = [{"role": "user", "content": "Look"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    assert joining.decode(tokens_of([calling], joining)[0]) == 'Look={"word": "object", "times": 2}'


def test_download_says_where_each_file_went_and_lists_the_folder_once(capsys, monkeypatch):
    for name in ("valid.txt", "photo.png", "more/train.txt"):
        Path("corpus", name).parent.mkdir(exist_ok=True)
        Path("corpus", name).write_text(name)
    listed, scandir = Counter(), os.scandir
    monkeypatch.setattr(os, "scandir", lambda path=".": listed.update([str(path)]) or scandir(path))
    with pytest.warns(DataWarning, match="left out 1 of its files, such as photo.png"):
        run_here("download", "model=llama", "dataset.path=corpus")
    said = capsys.readouterr().err
    for line in (
        "2 rows, from more/train.txt (1), train.txt (1)",
        "validation split: valid.txt",
        "left out: photo.png",
    ):
        assert line in said
    assert [count for path, count in listed.items() if path.startswith(os.path.abspath("corpus"))] == [1, 1]


def test_an_evaluation_of_held_out_rows_says_so():
    Path("corpus/test.txt").rename("corpus/other.txt")
    with pytest.warns(DataWarning, match=r"only the rows that are held out: 1, from \w+.txt .*eval_split=all"):
        stages.perplexity("llama", dataset={"path": "corpus"}, limit=1)


def test_sample_shows_its_start_and_warns_of_degenerate_samples(capsys):
    folder = run_here("sample", "model=llama", "dataset.path=corpus", "nsamples=4")
    start = AutoTokenizer.from_pretrained("llama").decode(np.load(folder / "input_ids.npy")[0, :20])
    said = capsys.readouterr().err
    assert f"The first sample starts: {start}" in said and "The samples are" not in said
    for text, message in [("ab ab " * 500, "only . distinct ids"), (prose(60) * 50, "mostly repeats")]:
        Path("a.jsonl").write_text(json.dumps({"text": text}))
        with pytest.warns(DataWarning, match=message):
            stages.calibration({"path": "a.jsonl"}, "llama", 64, 64)


def test_a_missing_relative_model_folder_is_named(hub_of_nothing):
    for name in ("checkpoints/w4", "./w4", "runs/a/b"):
        with pytest.raises(stages.UserError, match=f"{os.path.abspath(name)} does not exist"):
            stages.perplexity(name)


@pytest.fixture
def hub_of_nothing(monkeypatch, tmp_path):
    with Hub() as hub:
        hub.use(monkeypatch, tmp_path / "hub")
        yield
