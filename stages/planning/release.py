"""Compares a GGUF file's chat template and end tokens with its original's.

The file is scored on the original's ids, so no score shows a fault in either. Its users would meet the fault at once.
"""

from typing import Any

from stages.models.model import OwnChat, as_ids
from stages.planning.context import Context
from stages.tokens.chat import ChatTemplate
from stages.tokens.frozen import Frozen
from stages.tokens.reasoning import RENDER_ERRORS
from stages.tokens.tokenizer import from_frozen
from stages.util.files import digest_of
from stages.util.worker import Process, run_in

_USER, _REPLY = {"role": "user", "content": "What is 2 + 2?"}, {"role": "assistant", "content": "It is 4."}
_TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}, "required": []}}
_CONVERSATIONS: dict[str, tuple[list[Any], dict[str, Any]]] = {
    "a question": ([_USER], {}),
    "several turns": ([_USER, _REPLY, _USER], {}),
    "a system message": ([{"role": "system", "content": "Be brief."}, _USER], {}),
    "tools": ([_USER], {"tools": [{"type": "function", "function": _TOOL}]}),
}


def release_notes(context: Context) -> list[str]:
    if (own := context.models.model.own_chat()) is None:
        return []
    original, reference = context.frozen(context.tokenizer_step("eval")), context.models.reference
    ends = as_ids(original.specials["eos"])
    if reference:
        ends += as_ids(reference.token_config().get("eos_token_id")) + reference.stop_ids(context.pins)
    file = context.models.reference_file
    found = [
        _about_the_template(own, original.chat, file.facts["original"]["chat"] if file else None),
        _about_the_ends(own, original, ends),
    ]
    return [f"About the model: {note} No score shows this, but a chat would." for note in found if note]


def chat_facts(chat: dict[str, Any]) -> dict[str, Any]:
    """What a file's template is compared with: a digest of the original's, and its text for each conversation."""
    if "template" not in chat:
        return {}
    texts = run_in(Process.WITHOUT_TORCH, _rendered, chat["template"], chat["tokens"])
    return {"digest": digest_of(chat["template"]), "tokens": chat["tokens"], "texts": texts}


def _about_the_template(own: OwnChat, chat: dict[str, Any], exported: dict[str, Any] | None) -> str | None:
    if own.template and own.template == chat.get("template"):
        return None
    facts = chat_facts(chat) if exported is None else exported
    if not facts or digest_of(own.template) == facts["digest"]:
        return None
    if not own.template:
        return "The file has no chat template, and the original has one."
    texts = run_in(Process.WITHOUT_TORCH, _rendered, own.template, facts["tokens"])
    differing = next((name for name in texts if facts["texts"].get(name) not in (None, texts[name])), None)
    return differing and f"The file's chat template renders {differing} otherwise than the original's."


def _rendered(template: str, tokens: dict[str, Any]) -> dict[str, str | None]:
    """The text of each kind of conversation, or None if the template refuses that kind."""

    def rendered(messages: list[Any], options: dict[str, Any]) -> str | None:
        try:
            chat = ChatTemplate({"template": template, "tokens": tokens})
            # llama.cpp adds the BOS itself, so a file's template may leave it out.
            return chat.renderer()(messages, add_generation_prompt=True, **options).removeprefix(chat.bos)
        except RENDER_ERRORS:
            return None

    return {name: rendered(*conversation) for name, conversation in _CONVERSATIONS.items()}


def _about_the_ends(own: OwnChat, original: Frozen, ends: list[int]) -> str | None:
    if original.specials["eos"] is None or (own.eos in ends and original.specials["eos"] in own.stop_ids):
        return None
    decoder = from_frozen(original).decoder()

    def shown(ids: list[int]) -> str:
        tokens = {one: decoder.spell(one).decode(errors="replace") for one in ids}
        return " and ".join(f"{token} (id {one})" for one, token in tokens.items()) or "no token"

    return f"The file ends a reply at {shown(own.stop_ids)}, and the original at {shown(ends)}."
