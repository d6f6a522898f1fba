"""Warns when the papers' slow tokenizer would give other ids on a request's text than the tokenizer in use does."""

from pathlib import Path

import numpy as np

from stages.corpus.streams import character_start
from stages.messages import UserError
from stages.pipeline.records import TextFacts
from stages.run.graph import Step
from stages.run.memo import Memo, Validity
from stages.run.resolve import Resolver
from stages.run.runner import Runner
from stages.tokens.backend import Backend
from stages.tokens.frozen import CannotFreeze
from stages.tokens.slow.freezing import freeze_slow
from stages.tokens.slow.saved import SavedTokenizer
from stages.tokens.source import NamedTokenizer
from stages.tokens.tokenizer import Tokenizer, from_frozen
from stages.util.ragged import Ragged

COMPARED_BYTES = (1 << 14, 1 << 22)  # of the text's start; most differences show in the first, which is quick


def slow_tokenizer_warnings(resolver: Resolver, runner: Runner, step: Step) -> list[str]:
    """Warn if the slow tokenizer would give other ids, unless the user or a recipe has chosen between the two."""
    warnings = []
    for tokenize in (earlier for earlier in step.upstream() if earlier.stage == "tokenize" and not earlier.skip_reason):
        role = tokenize.name.partition("@")[2]
        named = resolver.unchosen_tokenizer(role)
        if named is None or tokenize.settings.encoding != "tokenizer" or tokenize.settings.sources:
            continue
        verdict = Memo(runner.stores[-1].state, ["slow ids differ", runner.key(tokenize), named.key])
        differ = verdict.read()
        if differ is None:
            differ = _compare(runner, tokenize, named)
            verdict.write(differ, Validity())
        if differ:
            warnings.append(
                f"On this text, the slow tokenizer of {named.name}, which most papers' code loads with use_fast=False, "
                "gives other ids than the one in use. Set slow_tokenizer=true for those, or slow_tokenizer=false to "
                "keep these without this warning."
            )
    return warnings


def _compare(runner: Runner, tokenize: Step, named: NamedTokenizer) -> bool | None:
    """Whether the slow tokenizer gives other ids. None if the text or the tokenizer's files are not at hand."""
    sources = {source.name: source for source in tokenize.inputs}
    results = [runner.result(source.step, paths=()) for source in sources.values()]
    if not all(result.store.has_all(result.hashes) for result in results):
        return None
    in_use = runner.open_input(sources["tokenizer"])
    if in_use.frozen.options["kind"] != "backend" or not _may_differ(Backend(in_use.frozen.backend)):
        return False
    try:
        slow = from_frozen(freeze_slow(SavedTokenizer(named.name, named.commit)))
    except CannotFreeze:
        return False
    except UserError:
        return None
    folder = runner.open_input(sources["detokenize"])
    if TextFacts.load(folder).ids:
        return False
    return any(_ids_differ(in_use, slow, folder, size, tokenize.settings.specials_as_text) for size in COMPARED_BYTES)


def _may_differ(backend: Backend) -> bool:
    """Whether the slow tokenizer can give other ids: it can for SentencePiece, and for BPE that splits digits."""
    return bool(backend.model.get("byte_fallback")) or any(step["type"] == "Digits" for step in backend.pre_tokenizers)


def _ids_differ(one: Tokenizer, other: Tokenizer, folder: Path, size: int, specials_as_text: bool) -> bool:
    documents = Ragged.open(folder / "data")
    stop = character_start(documents, min(size, len(documents.values)))
    head = Ragged(documents.read(0, stop), np.append(documents.offsets[: documents.offsets.searchsorted(stop)], stop))
    options = {"add_special_tokens": not TextFacts.load(folder).chat, "specials_as_text": specials_as_text}
    first, second = (tokenizer.encoder(**options).encode_all(head).values for tokenizer in (one, other))
    return not np.array_equal(first, second)
