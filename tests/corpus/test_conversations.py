"""Conversations in every layout and file format, and rows that are ids."""

import csv
import io
import json

import pandas
import pytest

from stages.messages import UserError
from tests.corpus.helpers import load, rows
from tests.corpus.hub import parquet

PLAIN = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q\nI"}, {"role": "assistant", "content": "A"}]
LAYOUTS = {
    "OpenAI": {"messages": PLAIN},
    "parts": {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in PLAIN]},
    "LlamaFactory's parts": {
        "messages": [turn | {"content": [{"type": "text", "value": turn["content"]}]} for turn in PLAIN]
    },
    "system_prompt": {"instruction": "Q", "input": "I", "response": "A", "system_prompt": "S"},
    "chosen text": {"messages": PLAIN[:2], "chosen": "A", "rejected": "B"},
    "chosen turn": {"messages": PLAIN[:2], "chosen": {"from": "gpt", "value": "A"}},
    "chosen conversation": {"messages": PLAIN[:2], "chosen": PLAIN},
    "chosen beside a reply": {"messages": PLAIN, "chosen": PLAIN},
    "ShareGPT": {"conversations": [{"from": "human", "value": "Q\nI"}, {"from": "gpt", "value": "A"}], "system": "S"},
    "Alpaca": {"instruction": "Q", "input": "I", "output": "A", "system": "S"},
    "completion": {"prompt": "Q\nI", "completion": "A", "system": "S"},
    "context": {"prompt": "Q", "context": "I", "response": "A", "system": "S"},
    "context of passages": {"query": "Q", "context": ["I"], "response": "A", "system": "S"},
    "a reply beside messages": {"messages": PLAIN[:2], "response": "A"},
    "preference text": {"prompt": "Q\nI", "chosen": "A", "rejected": "B", "system": "S"},
    "preference messages": {"prompt": PLAIN[:2], "chosen": PLAIN[2:], "rejected": PLAIN[2:]},
    "preference conversations": {"prompt": "Q\nI", "chosen": PLAIN, "rejected": PLAIN},
    "Orca's preferences": {"system": "S", "question": "Q\nI", "chosen": "A", "rejected": "B"},
    "OpenAI's preferences": {
        "input": {"messages": PLAIN[:2]},
        "preferred_output": PLAIN[2:],
        "non_preferred_output": [],
    },
    "completion of messages": {"prompt": PLAIN[:2], "completion": PLAIN[2:]},
}


def as_csv(records):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]))
    writer.writeheader()
    writer.writerows({key: x if isinstance(x, str) else json.dumps(x) for key, x in one.items()} for one in records)
    return text.getvalue()


def as_arrow(records):
    import pyarrow as pa

    sink, table = io.BytesIO(), pa.Table.from_pylist(records)
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write(table)
    return sink.getvalue()


WRITERS = {
    "jsonl": lambda records: "".join(json.dumps(one) + "\n" for one in records),
    "json": lambda records: json.dumps({"version": 1, "data": records}, indent=1),
    "parquet": lambda records: parquet(**{key: [one[key] for one in records] for key in records[0]}),
    "arrow": as_arrow,
    "csv": as_csv,
    "pandas.csv": lambda records: pandas.DataFrame(records).to_csv(),
    "pandas.json": lambda records: pandas.DataFrame(records).to_json(),
}


def conversations(path):
    return [json.loads(row) for row in rows(path)]


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_format_is_one_conversation(save, layout, form):
    assert conversations(save(f"a.{form}", WRITERS[form]([LAYOUTS[layout]] * 2))) == [PLAIN] * 2


def test_a_prompt_that_only_looks_like_messages_stays_text(save):
    for prompt in (json.dumps(PLAIN), "[" * 100_000, "{'a': b}"):
        ((asked, _),) = conversations(save("a.jsonl", json.dumps({"prompt": prompt, "completion": "A"})))
        assert asked == {"role": "user", "content": prompt}


def test_a_line_may_be_a_bare_list_of_messages_or_of_ids(save):
    assert conversations(save("a.jsonl", f"{json.dumps(PLAIN)}\r\n" * 2)) == [PLAIN] * 2
    assert rows(save("a.jsonl", "[1, 2]\n[3]\n")) == ["1 2 ", "3 "]
    assert rows(save("a.jsonl", '[{"role": "a", "content": "b", "text": "c"}]\n' * 2)) == ["c", "c"]


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    tool = {"type": "function", "function": {"name": "f", "parameters": dict.fromkeys(arguments, "string")}}
    return {"messages": [PLAIN[1], {"role": "assistant", "content": "", "tool_calls": [call]}], "tools": [tool]}


@pytest.mark.parametrize("form", WRITERS)
def test_tool_calls_keep_their_own_arguments(save, form):
    records = [calling({"city": "Oslo"}), calling({"amount": 2})]
    assert conversations(save(f"a.{form}", WRITERS[form](records))) == records


def test_calls_as_openai_and_sharegpt_write_them(save):
    expected = calling({"city": "Oslo"})
    function, tool = expected["messages"][1]["tool_calls"][0]["function"], expected["tools"][0]["function"]
    as_string = {"type": "function", "function": function | {"arguments": '{"city": "Oslo"}'}}
    openai = expected | {"messages": [PLAIN[1], {"role": "assistant", "content": None, "tool_calls": [as_string]}]}
    turns = [{"from": "human", "value": "Q\nI"}, {"from": "function_call", "value": json.dumps(function)}]
    called = {"role": "assistant", "function_call": as_string["function"]}
    in_a_part = {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(function)}]}
    for record in (
        openai,
        {"messages": [PLAIN[1], called], "functions": [tool]},
        {"conversations": turns, "tools": json.dumps([tool])},
        expected | {"messages": [PLAIN[1], in_a_part]},
    ):
        assert conversations(save("a.jsonl", json.dumps(record))) == [expected]


@pytest.mark.parametrize("form", ["jsonl", "pandas.csv"])
def test_reasoning_calls_and_results_among_the_parts_are_kept(save, form):
    thinking = {"type": "thinking", "thinking": "R", "signature": "x"}
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Rain"}]}
    turns = [
        {"role": "assistant", "content": [thinking, {"type": "text", "text": "A"}, call]},
        {"role": "user", "content": [result]},
        {"role": "assistant", "content": [{"type": "reasoning", "text": "R"}, {"type": "refusal", "refusal": "No"}]},
    ]
    (row,), counts = load(save(f"a.{form}", WRITERS[form]([{"messages": turns}])))
    calls = [{"type": "function", "function": {"name": "f", "arguments": {"city": "Oslo"}}, "id": "1"}]
    assert not counts["notes"] and json.loads(row) == [
        {"role": "assistant", "content": "A", "reasoning_content": "R", "tool_calls": calls},
        {"role": "tool", "content": "Rain", "tool_call_id": "1"},
        {"role": "assistant", "content": "No", "reasoning_content": "R"},
    ]


@pytest.mark.parametrize("form", WRITERS)
def test_what_belongs_to_a_conversation_and_is_not_read_is_named(save, form):
    record = LAYOUTS["chosen text"] | {"images": ["a.png"], "source": "a web site", "answer": "42"}
    record |= {"background": "A long story that the question cannot be understood without."}
    said = " ".join(load(save(f"a.{form}", WRITERS[form]([record] * 2)))[1]["notes"])
    assert all(part in said for part in ("their images", "only the chosen one", "'answer'", "'background'"))
    assert "'source'" not in said
    assert (
        "without 'response'"
        in load(save(f"b.{form}", WRITERS[form]([{"text": "Q", "response": "A"}] * 2)))[1]["notes"][0]
    )


EARLIER = [{"role": "user", "content": "Q0"}, {"role": "assistant", "content": "A0"}]


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("marks", [("prompt", "response"), ("instruction", "output")])
@pytest.mark.parametrize(
    "more",
    [
        *({"history": history} for history in (EARLIER, [["Q0", "A0"]], ["Q0", "A0"], [{"user": "Q0", "bot": "A0"}])),
        {"context": EARLIER},
    ],
)
def test_a_history_is_a_part_of_the_conversation(save, form, marks, more):
    record = dict(zip(marks, ("Q\nI", "A"), strict=True)) | {"system": "S"} | more
    found, counts = load(save(f"a.{form}", WRITERS[form]([record] * 2)))
    assert json.loads(found[0]) == [PLAIN[0], *EARLIER, *PLAIN[1:]] and not counts["notes"]


@pytest.mark.parametrize("form", WRITERS)
def test_a_reasoning_column_and_an_unwanted_reply(save, form):
    records = [{"prompt": "Q", "completion": "A", "reasoning": "R", "label": label} for label in (True, False)]
    wanted, unwanted = (json.loads(row)[-1] for row in rows(save(f"a.{form}", WRITERS[form](records))))
    assert wanted == {"role": "assistant", "content": "A", "reasoning_content": "R"} and unwanted["weight"] == 0


def test_images_are_counted_and_an_unknown_speaker_is_named(save):
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "Q"}]
    (row,), counts = load(save("a.jsonl", json.dumps({"messages": [{"role": "user", "content": parts}]})))
    assert json.loads(row) == [{"role": "user", "content": "Q"}] and "'image_url' (1)" in counts["notes"][0]
    with pytest.raises(UserError, match="line 1.*'narrator'"):
        rows(save("a.jsonl", json.dumps({"conversations": [{"from": "narrator", "value": "x"}]})))


def test_a_role_counts_in_any_case_and_a_strange_one_is_named(save):
    typed = [turn | {"role": f" {turn['role'].title()}"} for turn in PLAIN]
    (row,), counts = load(save("a.jsonl", json.dumps({"messages": typed})))
    assert json.loads(row) == PLAIN and not counts["notes"]
    _, counts = load(save("a.jsonl", json.dumps({"messages": [{"role": "asistant", "content": "A"}]})))
    assert "line 1: the role 'asistant'" in counts["notes"][0]


@pytest.mark.parametrize(
    "record, cause",
    [
        ({"conversations": [{"from": "human", "text": "Q"}]}, "lacks its role or its content"),
        ({"input_ids": [5, 6], "attention_mask": [None, 1]}, "only 0 and 1"),
    ],
)
def test_what_would_be_lost_is_refused(save, record, cause):
    with pytest.raises(UserError, match=cause):
        rows(save("a.jsonl", json.dumps(record)))


@pytest.mark.parametrize("form", WRITERS)
def test_ids_are_taken_without_their_padding(save, form):
    records = [{"input_ids": [5, 70_000, 0], "attention_mask": [1, 1, 0]}, {"input_ids": [0], "attention_mask": [1]}]
    found, counts = load(save(f"a.{form}", WRITERS[form](records)))
    assert found == ["5 70000 ", "0 "] and counts["ids"]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("glaive.sharegpt.json", 40),
        ("glaive.tools.jsonl", 80),
        ("oasst.messages.jsonl", 300),
        ("self-instruct.alpaca.json", 175),
    ],
)
def test_real_files_are_read_whole(corpora, name, count):
    found, counts = load(corpora / "chat" / name)
    assert len(found) == count and counts["chat"] and not counts["notes"]


def test_a_first_pair_without_its_prompt_does_not_make_the_rest_plain_text(tmp_path):
    path = tmp_path / "pairs.jsonl"
    path.write_text('{"chosen": "B"}\n{"prompt": "Q", "chosen": "A"}\n')
    assert [[turn["content"] for turn in json.loads(row)] for row in rows(path)] == [["Q", "A"]]


@pytest.mark.parametrize(
    ("field", "row"),
    [
        ("chosen", {"prompt": "Why?", "chosen": "So.", "rejected": "No."}),
        (
            "preferred_output",
            {
                "input": {"messages": [{"role": "user", "content": "Why?"}]},
                "preferred_output": [{"role": "assistant", "content": "So."}],
            },
        ),
    ],
)
def test_a_reply_that_text_field_names_is_read_with_its_prompt(save, field, row):
    (stored,) = rows(save("pairs.jsonl", json.dumps(row)), text_field=field)
    assert [message["content"] for message in json.loads(stored)] == ["Why?", "So."]
