"""Checks that span several steps. They can refuse or warn, but change no output, so they are in no cache key."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from stages.corpus.download import NAMED_FILES
from stages.corpus.sources import Located
from stages.messages import UserError
from stages.models.context import token_config
from stages.models.gguf import GgufModel
from stages.models.model import Model
from stages.models.served import ServedModel
from stages.reporting.formatting import printable
from stages.run.graph import Step, declarations
from stages.run.resolve import Resolver
from stages.run.runner import Runner
from stages.tokens.frozen import Frozen
from stages.tokens.source import NamedTokenizer
from stages.tokens.tokenizer import from_frozen
from stages.util.libraries import library_version


class _Names(NamedTuple):
    """What a message says of a model and of the tokenizer that does not match it."""

    model: str
    is_reference: bool
    tokenizer: str | None  # None for one in memory


def check_tokenizers(resolver: Resolver, runner: Runner, step: Step) -> None:
    """Refuse a model whose own tokenizer gives its ids other meanings than the tokenizer in use does.

    A vocabulary of the right size can still be the wrong one. Where a model has no tokenizer of its own, only its
    config's special ids can be compared, and the sizes, which the scorer does.
    """
    _check_files_stand_for_the_object(resolver, runner, step)
    for scoring in step.upstream():
        if "model" not in scoring.externals:
            continue
        model, in_use = scoring.externals["model"].value, resolver.step("tokenizer")
        source = in_use.externals["source"].value
        names = _Names(
            model.name, model is resolver.models.reference, source.name if isinstance(source, NamedTokenizer) else None
        )
        if isinstance(model, GgufModel):
            _compare_with_gguf(model, runner.folder(in_use), names)
            continue
        if isinstance(model, ServedModel):
            _compare_with_server(model, runner.folder(in_use), names)
            continue
        own = resolver.own_tokenizer(model)
        if own is None:
            _compare_special_ids(model, runner.folder(in_use), "reference" if names.is_reference else "model")
        if own is None or own.externals["source"].key == in_use.externals["source"].key:
            continue
        try:
            own_folder = runner.folder(own)
        except UserError:  # it cannot be loaded
            continue
        _compare_frozen(own_folder, runner.folder(in_use), names)


def try_model_before_its_reference(runner: Runner, step: Step, needed: set[str]) -> None:
    """Start the model once before its reference runs, so that a bad model is refused before hours of work.

    `needed` holds the keys of references for which some model has passed already, as in a sweep.
    """
    runs = {one.stage: one for one in step.upstream() if "model" in one.externals}
    if not {"score", "reference"} <= runs.keys():
        return
    ours, theirs = ((runs[name].externals["model"].key, runs[name].settings.options) for name in ("score", "reference"))
    differ = ours != theirs or ours[0] is None
    (windows,) = (one for one in runs["score"].inputs if one.name == "chunk")
    if "replies" in runs and not runner.find(runs["replies"], paths=()):  # the reference has to sample them first
        if differ:
            runner.try_model(runs["score"], runs["replies"].inputs[0], windows.step.settings.seqlen)
    elif (key := runner.key(runs["reference"])) not in needed and not runner.find(runs["reference"], paths=()):
        if differ:
            runner.try_model(runs["score"], windows, windows.step.settings.seqlen)
        needed.add(key)


def version_warnings(runner: Runner, step: Step) -> list[str]:
    """Warn if a cached run used another version of transformers, whose arithmetic may differ."""
    warnings, installed = [], library_version("transformers")
    for run in (earlier for earlier in step.upstream() if "model" in earlier.externals):
        if (version := runner.result(run, paths=()).counts.get("transformers_version")) not in (None, installed):
            warnings.append(
                f"The cached run of {run.externals['model'].value.label} was made under transformers {version}, and "
                f"{installed} is installed. --force, or force=True, runs it again."
            )
    return warnings


def warn_if_one_file_serves_both_roles(resolver: Resolver, runner: Runner, steps: list[Step]) -> None:
    """Warn once a dataset's only file has been read for both roles, or is about to be by these steps."""
    downloads = [one for step in steps for one in step.upstream() if "rows" in one.externals]
    keys = set(map(runner.key, downloads))
    for download in (one for one in downloads if one.externals["rows"].value.shared):
        other_role = "download@eval" if download.name == "download@train" else "download@train"
        key = runner.key(replace(download, declaration=declarations()[other_role]))
        record = runner.stores[-1].runs(key)
        resolver.pins.watch([] if record.exists() else [record])
        if key in keys or record.exists():
            name = Path(next(iter(download.externals["rows"].files), "The dataset")).name
            resolver.warnings.append(
                f"{name} serves both for calibration and for evaluation, which flatters a model calibrated on it. Set "
                "eval_dataset, or give a folder of files with train and test in their names."
            )


def _check_files_stand_for_the_object(resolver: Resolver, runner: Runner, step: Step) -> None:
    """Refuse a tokenizer in memory that was changed after loading, if its files are used in its place."""
    given = resolver.objects.tokenizer
    for frozen in (earlier for earlier in step.upstream() if earlier.stage == "tokenizer"):
        source = frozen.externals["source"].value
        if given is None or not isinstance(source, NamedTokenizer):
            continue
        specials = Frozen.open(runner.folder(frozen, ("specials.json",))).specials
        if changed := [
            key for key in ("vocab_size", "adds_bos", "as_text") if specials[key] != given.frozen.specials[key]
        ]:
            raise UserError(
                f"slow_tokenizer and recipes build the tokenizer from the files of {source.name}, but the one passed "
                f"differs from them in {changed[0]}. Save it and pass the folder, or pass {source.name!r} itself."
            )


def _compare_with_gguf(model: GgufModel, in_use: Path, names: _Names) -> None:
    """Refuse a tokenizer whose ids differ from the GGUF file's. SentencePiece's mark for a space counts as a space."""
    frozen = Frozen.open(in_use)
    if frozen.specials.get("vocab_digest") is not None:
        theirs, ours = (
            {index: token.replace("▁", " ") for index, token in vocabulary.items()}
            for vocabulary in (model.file.vocabulary(), from_frozen(frozen).vocabulary())
        )
        _compare_vocabularies(theirs, ours, names)


def _compare_with_server(model: ServedModel, in_use: Path, names: _Names) -> None:
    """Refuse a tokenizer that decodes a sample of its vocabulary differently from the server."""
    frozen = Frozen.open(in_use)
    if frozen.specials.get("vocab_digest") is None:
        return
    stripped = {index: token.lstrip("Ġ▁") for index, token in sorted(from_frozen(frozen).vocabulary().items())}
    words = [index for index, token in stripped.items() if token.isascii() and token.isalpha()]
    ids = words[:: len(words) // 32 + 1][: model.context]
    if len(ids) > 1:
        texts = zip(ids[1:], model.score(ids).texts, strict=True)
        theirs = {index: text.lstrip("Ġ▁ ") for index, text in texts if text}
        _compare_vocabularies(theirs, stripped, names)


def _compare_special_ids(model: Model, in_use: Path, role: str) -> None:
    """Refuse a tokenizer in which the config's BOS and EOS are ordinary text."""
    config, frozen = model.token_config(), Frozen.open(in_use)
    stated = _special_ids(config)
    ours = {frozen.specials.get(name) for name in ("bos", "eos", "pad", "unk")} - {None}
    if not stated or not ours or stated & ours or frozen.specials.get("vocab_digest") is None:
        return
    ordinary = from_frozen(frozen).vocabulary()
    if stated <= ordinary.keys() and not _kept_default_ids(config):
        raise UserError(
            f"The tokenizer does not match the {role} {model.label}, which has none of its own: its config has "
            f"{min(stated)} as a BOS or EOS id, which is {ordinary[min(stated)]!r} here. Use the tokenizer that it was "
            "trained with, or correct the config's bos_token_id and eos_token_id."
        )


def _special_ids(config: dict[str, Any]) -> set[int]:
    values = [config.get("bos_token_id"), config.get("eos_token_id")]
    ids = [index for value in values for index in (value if isinstance(value, list) else [value])]
    return {index for index in ids if isinstance(index, int)}


def _kept_default_ids(config: dict[str, Any]) -> bool:
    """Whether the config has its own vocabulary size but its class's default special ids, which then mean nothing."""
    from transformers import CONFIG_MAPPING

    if config["model_type"] not in CONFIG_MAPPING:
        return True
    default = token_config(CONFIG_MAPPING[config["model_type"]]())
    return _special_ids(default) == _special_ids(config) and default["vocab_size"] != config["vocab_size"]


def _compare_frozen(own: Path, in_use: Path, names: _Names) -> None:
    digests = {Frozen.open(folder).specials.get("vocab_digest") for folder in (own, in_use)}
    if None in digests or len(digests) == 1:  # a tokenizer written in Python has no vocabulary that can be read
        return
    theirs, ours = (from_frozen(Frozen.open(folder)).vocabulary() for folder in (own, in_use))
    _compare_vocabularies(theirs, ours, names)


def _compare_vocabularies(theirs: dict[int, str], ours: dict[int, str], names: _Names) -> None:
    different = [index for index in sorted(theirs.keys() & ours.keys()) if theirs[index] != ours[index]]
    if not different:
        return
    if names.is_reference:
        model, advice = "reference", "Losses can be compared token by token only under one tokenizer."
    else:
        model, advice = "model", "Use the tokenizer that the model was trained with."
    first, here = different[0], f"in that of {names.tokenizer}" if names.tokenizer else "here"
    raise UserError(
        f"The tokenizer does not match the {model} {names.model}: {len(different):,} ids stand for other tokens in its "
        f"own, such as {first}, which is {theirs[first]!r} there and {ours[first]!r} {here}. {advice}"
    )


def file_summary(step: Step, counts: dict[str, Any]) -> list[str]:
    """Lines for a download step's summary."""
    located: Located | None = step.externals["rows"].value if "rows" in step.externals else None
    if located is None or not located.names:
        return []
    share = f" of {counts['rows_read']:,}" if "hold_out" in located.key else ""
    lines = [f"{counts['rows']:,}{share} rows, from {_used(located, counts)}"]
    for split, names in located.others.items():
        if names:
            what = split if split == "left out" else f"not read here, being the {split} split"
            lines.append(f"{what}: {_listed(names[:NAMED_FILES], len(names))}")
    return lines


def held_out_warnings(runner: Runner, step: Step) -> list[str]:
    """Warn when only the held-out rows were evaluated."""
    warnings = []
    for download in (earlier for earlier in step.upstream() if "rows" in earlier.externals):
        located = download.externals["rows"].value
        if located.names and located.key.get("hold_out", {}).get("keep") == "validation":
            counts = runner.result(download, paths=()).counts
            warnings.append(
                f"Evaluation takes only the {counts['rows']:,} of {counts['rows_read']:,} rows that are held out, from "
                f"{_used(located, counts)}. To score every row, set dataset.eval_split=all."
            )
    return warnings


def _used(located: Located, counts: dict[str, Any]) -> str:
    return _listed([f"{located.names[file]} ({rows:,})" for file, rows in counts["rows_by_file"]], counts["files_used"])


def _listed(first: list[str], count: int) -> str:
    return printable(", ".join(first)) + (f" and {count - len(first):,} more files" if count > len(first) else "")
