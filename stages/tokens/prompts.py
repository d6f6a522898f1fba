"""The prompts that a model is to answer, out of stored conversations or rows of text."""

import json
from collections.abc import Iterator
from typing import Any

from stages.messages import UserError
from stages.util.ragged import Ragged

Conversation = dict[str, Any]


def conversations_in(rows: Ragged, count: int, first: int = 0) -> Iterator[tuple[int, Conversation]]:
    """The first `count` stored conversations, each with its row's number, which counts from `first`."""
    for row in range(count):
        stored = json.loads(rows.read(rows.offsets[row], rows.offsets[row + 1]).tobytes() or "[]")
        yield first + row, stored if isinstance(stored, dict) else {"messages": stored}


def prompts_in(rows: Ragged, count: int, are_conversations: bool) -> Iterator[tuple[int, Conversation]]:
    """Each conversation without the reply that ends it. A row of text is a user's message."""
    as_messages = ((row, {"messages": [{"role": "user", "content": rows.text(row)}]}) for row in range(count))
    for row, conversation in conversations_in(rows, count) if are_conversations else as_messages:
        messages = list(conversation["messages"])
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if any(message["content"].strip() for message in messages):
            yield row, conversation | {"messages": messages}


def without_evaluated(
    prompts: list[tuple[int, Conversation]], evaluated: Iterator[tuple[int, Conversation]]
) -> tuple[list[tuple[int, Conversation]], list[str]]:
    """The prompts that evaluation does not have, and a warning if any were left out."""
    taken = {_last_question(conversation) for _, conversation in evaluated}
    kept = [(row, conversation) for row, conversation in prompts if _last_question(conversation) not in taken]
    if prompts and not kept:
        raise UserError(
            "Every prompt is also one of the evaluation's, and calibration may not share any. To split the rows, set "
            "dataset.eval_split=validation dataset.validation_share=0.2 for both. To evaluate on other text, set "
            "eval_dataset."
        )
    note = f"Prompts left out of calibration because evaluation has them too: {len(prompts) - len(kept):,}."
    return kept, [note] * (len(kept) < len(prompts))


def _last_question(conversation: Conversation) -> tuple[str, ...]:
    """The words of the user's last message. Case, spacing and a system message do not make it another prompt."""
    messages = conversation["messages"]
    last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
    return tuple(last["content"].casefold().split())
