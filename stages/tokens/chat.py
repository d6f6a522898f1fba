"""A tokenizer's chat template, as a function that takes messages in the one form that the readers give them."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from stages.messages import UserError
from stages.tokens.frozen import Frozen
from stages.tokens.mistral import MARKER, MistralCommon
from stages.tokens.reasoning import FIELDS, PROBE, QUESTION, RENDER_ERRORS, Message, reasoning_field
from stages.tokens.replies import Messages, Render
from stages.util.libraries import chat_renderer
from stages.util.worker import Process, process_for

# Some templates write today's date, which would make each day's text another.
TODAY = datetime(2025, 1, 1)
_TEMPLATES = ("template", "tool_use")  # a tokenizer may have a second one for conversations with tools
_NOW = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class ChatTemplate:
    chat: dict[str, Any]  # the content of a frozen tokenizer's chat.json
    source: Any = None  # the tokenizer's source, which is loaded only if its own code renders conversations

    @classmethod
    def open(cls, folder: Path, source: Any) -> "ChatTemplate":
        return cls(Frozen.open(folder).chat, source)

    @property
    def process(self) -> Process:
        """A named tokenizer's template is rendered by transformers, in the process that loads the tokenizer."""
        return process_for(self.source) if self.chat else Process.CALLER

    @property
    def text(self) -> str:
        return "".join(self.chat.get(name, "") for name in _TEMPLATES)

    @property
    def bos(self) -> str:
        if "mistral_common" in self.chat:
            return f"{MARKER}<s>"
        return str(self.chat["tokens"].get("bos_token") or "")

    def reads(self, argument: str) -> bool:
        return bool(re.search(rf"(?<![\w.]){re.escape(argument)}\b", self.text))

    def renderer(self) -> Render:
        """A function of the messages, and of the options of `apply_chat_template`."""
        if not self.chat:
            raise UserError(
                "The rows are chat messages, but the tokenizer has no chat template. Name an instruction-tuned model's "
                "tokenizer with tokenizer=, or a plain field with dataset.text_field=."
            )
        if "mistral_common" in self.chat:
            return MistralCommon(self.source.load()).render
        usual, for_tools = (self._compiled(self.chat.get(name, self.chat["template"])) for name in _TEMPLATES)
        return lambda messages, **options: (for_tools if options.get("tools") else usual)(messages, **options)

    def _compiled(self, template: str) -> Render:
        template = _NOW.sub(lambda call: json.dumps(TODAY.strftime(call[2])), template)
        render = chat_renderer(template, self.chat["tokens"])
        for change in (_with_arguments_as_text, _with_call_ids, _with_empty_reasoning):
            render = _retrying_with(change, render)
        return _for_its_kind_of_content(render)


def _for_its_kind_of_content(render: Render) -> Render:
    """Give each message's content the form that the template needs to show the message, its reasoning and its calls."""

    def shows(candidate: Render, messages: Messages) -> bool:
        with suppress(*RENDER_ERRORS):
            text = candidate(messages)
            return PROBE in text and not re.search("""['"]type['"]: ['"]t""", text)
        return False

    call = {"type": "function", "function": {"name": PROBE, "arguments": {}}}
    trials: list[tuple[Messages, Callable[[Message], Message]]] = [
        ([QUESTION | {"content": PROBE}], _as_parts),
        ([QUESTION, {"role": "assistant", "content": "Yes.", FIELDS[0]: PROBE}], _with_reasoning_part),
        ([QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], _without_empty_content),
    ]
    for messages, change in trials:
        if not shows(render, messages) and shows(changed := _changing_each(change, render), messages):
            return changed
    return render


def _changing_each(change: Callable[[Message], Message], render: Render) -> Render:
    return lambda messages, **options: render(list(map(change, messages)), **options)


def _retrying_with(change: Callable[[Message], Message], render: Render) -> Render:
    """If the template refuses the messages, it is given them once more with this change to each."""

    def either_way(messages: Messages, **options: Any) -> str:
        try:
            return render(messages, **options)
        except RENDER_ERRORS:
            if (changed := list(map(change, messages))) != messages:
                with suppress(*RENDER_ERRORS):
                    return render(changed, **options)
            raise

    return either_way


def _as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_reasoning_part(message: Message) -> Message:
    """Put the reasoning into a `thinking` part, as Mistral's reasoning models take it."""
    if not (reasoning := reasoning_field(message)):
        return message
    return message | {"content": [{"type": "thinking", "thinking": reasoning}, *_as_parts(message)["content"]]}


def _without_empty_content(message: Message) -> Message:
    return message | {"content": None} if "tool_calls" in message and not message["content"] else message


def _with_arguments_as_text(message: Message) -> Message:
    """Write tool arguments as a JSON string, which DeepSeek's templates need."""

    def with_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"].get("arguments")
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    return message | {"tool_calls": list(map(with_text, message["tool_calls"]))} if "tool_calls" in message else message


def _with_call_ids(message: Message) -> Message:
    """Give each tool call and its answer an id of nine characters, which Mistral's templates need."""
    if "tool_calls" in message:
        return message | {"tool_calls": [{"id": "call00001"} | call for call in message["tool_calls"]]}
    return {"tool_call_id": "call00001"} | message if message["role"] == "tool" else message


def _with_empty_reasoning(message: Message) -> Message:
    return {FIELDS[0]: ""} | message if message["role"] == "assistant" else message
