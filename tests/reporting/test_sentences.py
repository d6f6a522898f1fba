"""What a report says follows from what was scored."""

import json
import sys
from pathlib import Path

import pytest

import stages
from stages.messages import without_advice
from tests.models.plain import evaluate
from tests.pipeline.test_sampled_replies import chat_model, write_rows
from tests.projects import prose, run_here, write_model
from tests.reporting.folders import plain

pytestmark = [
    pytest.mark.usefixtures("work", "no_charts"),
    pytest.mark.filterwarnings("ignore::stages.messages.DataWarning"),
]


def texts(report):
    return {path.name: plain(path.read_text("utf-8")) for path in report.glob("*.*")}


def test_a_mixture_under_the_chat_protocol_says_what_was_scored_of_each_source():
    turns = [[("user", prose(4, seed)), ("assistant", prose(6, seed))] for seed in range(9)]
    write_rows(({"messages": [{"role": role, "content": text} for role, text in one]} for one in turns), "chats.jsonl")
    sources = [{"path": "corpus", "line_format": "wikitext"}, {"path": "chats.jsonl"}]
    mixture = {"name": "mixture", "sources": sources}
    result = evaluate(chat_model("chat"), dataset=mixture, protocol="chat", reference=chat_model("other", 1), seqlen=64)
    share = result.domains["corpus"]["tokens_scored"] / result.tokens_scored
    sentence = f"{share:.0%} are plain text of corpus and {1 - share:.0%} are the replies in chats.jsonl"
    files = texts(run_here("report"))
    assert 0.5 < share < 0.95 and all(sentence in files[name] for name in ("model_card.md", "table.txt", "report.html"))
    assert not any(words in text for text in files.values() for words in ("Only the assistant", "canonical=true"))
    assert result.settings["line_format"] == {"corpus": "wikitext", "chats.jsonl": "plain"}

    ids = json.loads((result.folder / "tokens.json").read_text())
    worst, place = ids[0], int(result.array("kl").argmax())
    piece = int((result.plan.scored.cumsum() > place).argmax())
    position = result.plan.length[piece] - (result.plan.scored.cumsum()[piece] - place)
    assert worst["position"] == position and worst["domain"] in result.domains
    assert f"{worst['domain']}, window {worst['window']}, position {position}" in files["report.html"]


def test_advice_goes_to_the_terminal_and_into_no_file(capsys):
    for number in range(3):
        write_rows(({"text": prose(80, 9 * number + row)} for row in range(4)), f"rows/{number}.jsonl")
    run_here("evaluate", "llama", "dataset.path=rows", "seqlen=32")
    assert "set dataset.eval_split=all" in " ".join(capsys.readouterr().err.split())
    for name, text in texts(run_here("report")).items():
        assert "rows that are held out" in text and "dataset.eval_split" not in text, name


@pytest.mark.parametrize(
    ("fact", "advice"),
    [
        ("a.txt serves both for calibration and for evaluation.", "Set eval_dataset, or give a folder."),
        ("The local copy is not canonical. Results may differ from published ones.", ""),
        ("The data of a.dvc is not here, and is left out.", "`dvc pull` fetches it."),
        ("The tokenizer is rebuilt from q.gguf.", "Name the model that it was made from with tokenizer=."),
        ("Its logits are as it rounds them. That adds to any KL divergence.", "Running it in float32 avoids this."),
    ],
)
def test_a_note_keeps_its_facts(fact, advice):
    assert without_advice(f"{fact} {advice}".strip()) == fact


@pytest.mark.parametrize(("part", "has_a_winner"), [({}, True), ({"budget": 200}, False), ({"limit": 4}, False)])
def test_models_of_two_tokenizers_have_a_winner_only_on_the_same_text(part, has_a_winner):
    write_model(Path("other"), tokenizer_seed=1)
    evaluate("llama", **part), evaluate("other", **part)
    table = texts(run_here("report"))["table.txt"]
    assert ("marks the best" in table, "different parts of corpus" in table) == (has_a_winner, not has_a_winner)


def test_what_users_may_write_is_taken(monkeypatch):
    written = []
    monkeypatch.setattr(
        sys, "stderr", type("Log", (), {"write": staticmethod(written.append), "flush": lambda _: None})()
    )
    result = evaluate("llama", reference="llama", max_memory="8_000_000_000")
    assert stages.table([result], ["kl_max"]).shape[0] == 1 and any("Scoring" in text for text in written)


def test_a_refusal_gives_the_true_cause():
    evaluate("llama", name="a"), evaluate("llama", name="b")
    with pytest.raises(SystemExit, match="There are results named 'a', but none has seqlen=7"):
        run_here("compare", "a", "b", "--where", "seqlen=7")
    with pytest.raises(SystemExit) as refusal:
        run_here("evaluate", "zzz=1")
    assert "no setting named zzz" in refusal.value.code and "sample" not in refusal.value.code
