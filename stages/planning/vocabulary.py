"""Refuses a model whose own tokenizer gives its ids other meanings than the tokenizer in use does.

A vocabulary of the right size can still be the wrong one. Where a model has no tokenizer of its own, only its config's
special ids can be compared, and the sizes, which the scorer does. The check can only refuse, so it is in no cache key.
"""

from typing import Any

from stages.messages import UserError
from stages.models.context import token_config
from stages.models.model import Model, Vocabulary, as_ids
from stages.planning.context import Context
from stages.tokens.choice import TokenizerChoice
from stages.tokens.frozen import Frozen
from stages.tokens.tokenizer import from_frozen


def check(context: Context, model: Model) -> None:
    in_use = context.tokenizer_step("eval") if context.models.reference_file else context.step("tokenizer")
    own = None if model.states_vocabulary else context.own_tokenizer(model, TokenizerChoice())
    if model.is_awaited or (own and own.externals["source"].key == in_use.externals["source"].key):
        return
    role, frozen = "reference" if model is context.models.reference else "model", context.frozen(in_use)
    if (digest := frozen.specials.get("vocab_digest")) is None:  # a tokenizer written in Python has no vocabulary
        return
    if model.states_vocabulary:
        theirs, ours = model.compared_vocabularies(from_frozen(frozen).vocabulary())
    elif own is None:
        _compare_special_ids(model, frozen, role)
        return
    else:
        try:
            its_own = context.frozen(own)
        except UserError:  # it cannot be loaded
            return
        if its_own.specials.get("vocab_digest") in (None, digest):
            return
        theirs, ours = (from_frozen(one).vocabulary() for one in (its_own, frozen))
    name = getattr(in_use.externals["source"].value, "name", None)
    _compare_vocabularies(theirs, ours, model, role, "the reference file" if context.models.reference_file else name)


def _compare_vocabularies(theirs: Vocabulary, ours: Vocabulary, model: Model, role: str, tokenizer: str | None) -> None:
    different = [index for index in sorted(theirs.keys() & ours.keys()) if theirs[index] != ours[index]]
    if not different:
        return
    if role == "reference":
        advice = "Losses can be compared token by token only under one tokenizer."
    elif tokenizer == "the reference file":
        advice = "Take a reference file of the model's own original."
    else:
        advice = "Use the tokenizer that the model was trained with."
    first, here = different[0], f"in that of {tokenizer}" if tokenizer else "here"
    raise UserError(
        f"The tokenizer does not match the {role} {model.name}: {len(different):,} ids stand for other tokens in its "
        f"own, such as {first}, which is {theirs[first]!r} there and {ours[first]!r} {here}. {advice}"
    )


def _compare_special_ids(model: Model, frozen: Frozen, role: str) -> None:
    """Refuse a tokenizer in which the config's BOS and EOS are ordinary text."""
    config = model.token_config()
    stated = _special_ids(config)
    ours = {frozen.specials.get(name) for name in ("bos", "eos", "pad", "unk")} - {None}
    if not stated or not ours or stated & ours:
        return
    ordinary = from_frozen(frozen).vocabulary()
    if stated <= ordinary.keys() and not _kept_default_ids(config):
        raise UserError(
            f"The tokenizer does not match the {role} {model.label}, which has none of its own: its config has "
            f"{min(stated)} as a BOS or EOS id, which is {ordinary[min(stated)]!r} here. Use the tokenizer that it was "
            "trained with, or correct the config's bos_token_id and eos_token_id."
        )


def _special_ids(config: dict[str, Any]) -> set[int]:
    return {*as_ids(config.get("bos_token_id")), *as_ids(config.get("eos_token_id"))}


def _kept_default_ids(config: dict[str, Any]) -> bool:
    """Whether the config has its own vocabulary size but its class's default special ids, which then mean nothing."""
    from transformers import CONFIG_MAPPING

    if config["model_type"] not in CONFIG_MAPPING:
        return True
    default = token_config(CONFIG_MAPPING[config["model_type"]]())
    return _special_ids(default) == _special_ids(config) and default["vocab_size"] != config["vocab_size"]
