"""Derive the metrics from the kept scores, and record what they mean. This loads no model."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stages.pipeline.records import Counts, Provenance, Runtime, ScoreFacts
from stages.planning.command import model_command, reference_command, shared_paths
from stages.planning.context import Context
from stages.planning.datasets import (
    evaluates_a_mixture,
    label_of,
    samples_any_replies,
    samples_replies,
)
from stages.planning.release import release_notes
from stages.planning.settings import defining_values, fill
from stages.planning.stage import Stage, Step, upstream_of
from stages.reporting.passages import worst_passages, worst_tokens
from stages.result.definition import RUN_FACTS, Definition, Labels
from stages.scoring.metrics import (
    COUNTS,
    headline,
    mean_over_domains,
    size_metrics,
    summarize,
    summarize_choices,
    window_sums,
)
from stages.scoring.run_options import of_reference
from stages.tokens.tokenizer import Tokenizer
from stages.util.executor import Arrays
from stages.util.files import json_bytes, read_json
from stages.util.keys import DERIVED
from stages.util.libraries import library_version
from stages.util.ragged import Ragged
from stages.util.spans import Spans
from stages.windows.pieces import Pieces, glm_totals
from stages.windows.plan import NO_PREFIX, Plan


@dataclass(frozen=True)
class Settings:
    passage: str | None  # if set, perplexity and accuracy are per passage
    accuracy: str | None  # the name of that metric
    words: str = "split"
    windows: str = ""
    replies: str | None = None  # `sampled` if the reference or else the model wrote them, or `partly sampled`
    model_file: dict[str, Any] | None = field(default=None, metadata=DERIVED)  # what a card says of it
    notes: list[str] = field(default_factory=list, metadata=DERIVED)
    definition: dict[str, Any] = field(default_factory=dict, metadata=DERIVED)


@dataclass(frozen=True)
class Inputs:
    score: Path
    chunk: Path
    tokenizer: Tokenizer


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    data, provenance, scoring = inputs.chunk / "data", Provenance.load(inputs.chunk), ScoreFacts.load(inputs.score)
    ids, windows, spans = Ragged.open(data).values, Plan.open(data / "plan.npy"), Spans.open(data)
    pieces, text = Pieces.of(windows, spans), np.load(data / "text.npy")
    arrays, plan = {}, pieces.plan
    for path in sorted((inputs.score / "data").glob("*.npy")):
        if spans.replies is None:
            arrays[path.stem] = np.load(path)
            runtime.link(path, out / path.name)
        else:
            arrays[path.stem] = np.load(path)[pieces.token_indices(windows)]
            np.save(out / path.name, arrays[path.stem])

    glm = read_json(data / "glm.json") if (data / "glm.json").exists() else None
    choices = np.load(data / "choices.npy") if settings.windows == "choices" else None
    metrics = _summarize(settings, arrays, pieces, text, glm, choices) | _sizes(scoring)
    if choices is not None:
        runtime.link(data / "choices.npy", out / "choices.npy")
        (out / "choices.csv").write_bytes(_choices_table(arrays["nll"], plan, choices))
    if spans.conversations is not None:
        metrics |= read_json(data / "conversations.json")
    canonical = None if provenance.scored and provenance.canonical else provenance.canonical  # no mixture is published
    flags = {"canonical": canonical, "head_only": provenance.head_only}
    (out / "metrics.json").write_bytes(json_bytes(metrics | flags))
    (out / "headline.json").write_bytes(json_bytes(headline(metrics)))
    (out / "windows.csv").write_bytes(_windows_table(arrays["nll"], pieces))
    plan.save(out / "plan.npy")
    np.save(out / "targets.npy", plan.targets(ids))
    if "kl" in arrays:
        for name, find in (("passages", worst_passages), ("tokens", worst_tokens)):
            found = find(arrays, plan, ids, inputs.tokenizer.decoder())
            for one in found:  # its window is still the number of a piece
                one |= {"domain": spans.names[pieces.domain[one["window"]]]} if spans.names else {}
                one["window"] = int(pieces.window[one["window"]])
            (out / f"{name}.json").write_bytes(json_bytes(found))
    notes, breakdown = provenance.notes + scoring.notes + settings.notes, {}
    if spans.names:
        domains = _by_domain(settings, arrays, pieces, text, spans.names, choices)
        breakdown = {"domains": domains, "domain_mean": mean_over_domains(list(domains.values()))}
        (out / "domains.json").write_bytes(json_bytes(breakdown))
        np.save(out / "domains.npy", np.searchsorted(sorted(domains), np.array(spans.names)[pieces.domain]))
        if unscored := [name for name in spans.names if name not in domains]:
            notes.append(f"No token was scored of {len(unscored)} of the domains, such as {unscored[0]!r}.")

    measured = provenance.for_definition() | {"shots": provenance.shots, "canonical": canonical}
    if provenance.scored and settings.windows == "replies":
        measured["scored"] = provenance.scored
    bos_id = int(plan.prefix.max())
    measured["bos_id"] = None if bos_id == NO_PREFIX else bos_id
    measured |= {name: scoring.model[name] for name in RUN_FACTS}
    measured |= of_reference({name: (scoring.reference or {}).get(name) for name in RUN_FACTS})
    return {
        "definition": settings.definition | measured,
        "metrics": metrics,
        "scoring": asdict(scoring),
        "head_only": provenance.head_only,
        "notes": notes,
        "model_file": settings.model_file,
        "rows_digest": provenance.rows_digest,
        **breakdown,
        "special_tokens_in_text": provenance.special_tokens_in_text,
    }


def _summarize(
    settings: Settings,
    arrays: Arrays,
    pieces: Pieces,
    text: np.ndarray,
    glm: dict[str, int] | None,
    choices: np.ndarray | None,
) -> dict[str, Any]:
    plan, unit = pieces.plan, "passage" if settings.passage else "token"
    if settings.windows == "documents" and len(np.unique(plan.group)) == 1:  # a lone document's windows are the draws
        plan = replace(plan, group=pieces.window)
    options: dict[str, Any] = {"unit": unit, "accuracy_name": settings.accuracy, "glm": glm}
    measure = partial(summarize, is_sampled=settings.replies == "sampled", **options)
    measure = measure if choices is None else partial(summarize_choices, choices=choices)
    metrics = measure(arrays, plan, text)
    if "reference_nll" in arrays:  # the reference's own metrics, so that a table can show it without scoring it again
        theirs = {name: arrays[f"reference_{name}"] for name in ("nll", "correct")}
        own = measure(theirs, plan, text)
        metrics |= of_reference({name: value for name, value in own.items() if name not in COUNTS})
    return metrics | {"windows": len(np.unique(pieces.window))}


def _by_domain(
    settings: Settings, arrays: Arrays, pieces: Pieces, text: np.ndarray, names: list[str], choices: np.ndarray | None
) -> dict[str, Any]:
    domains, domain_of_token = {}, np.repeat(pieces.domain, pieces.plan.scored)
    for domain in np.unique(pieces.domain):
        rows, tokens = pieces.domain == domain, np.flatnonzero(domain_of_token == domain)
        glm = glm_totals(pieces.plan[rows], text[rows]) if settings.words == "glm" else None
        its_arrays = {name: values[tokens] for name, values in arrays.items()}
        its_choices = None if choices is None else choices[rows]
        domains[names[domain]] = _summarize(settings, its_arrays, pieces[rows], text[rows], glm, its_choices)
    return domains


def _sizes(scoring: ScoreFacts) -> dict[str, Any]:
    def of(facts: dict[str, Any]) -> dict[str, Any]:
        return size_metrics(facts["size_bytes"], facts["parameters"]) | {"sparsity": facts["sparsity"]}

    return of(scoring.model) | (of_reference(of(scoring.reference)) if scoring.reference else {})


def _choices_table(nll: np.ndarray, plan: Plan, choices: np.ndarray) -> bytes:
    numbers = np.arange(len(choices)) - np.searchsorted(choices[:, 0], choices[:, 0])
    rows = zip(choices[:, 0], numbers, choices[:, 1], -window_sums(nll, plan), strict=True)
    lines = [f"{question},{choice},{is_right},{value:.6f}\n" for question, choice, is_right, value in rows]
    return "".join(["question,choice,is_right,log_likelihood\n", *lines]).encode()


def _windows_table(nll: np.ndarray, pieces: Pieces) -> bytes:
    tokens = np.bincount(pieces.window, pieces.plan.scored).astype(int)
    rows = zip(
        tokens.tolist(), (np.bincount(pieces.window, window_sums(nll, pieces.plan)) / tokens).tolist(), strict=True
    )
    lines = [f"{window},{tokens},{mean:.6f}\n" for window, (tokens, mean) in enumerate(rows)]
    return "".join(["window,tokens,mean_nll\n", *lines]).encode()


def plan_step(context: Context, role: str) -> Step:
    model, reference, file = context.models.model, context.models.reference, context.models.reference_file
    settings = Settings(**file.facts["evaluation"]) if file else _of_the_text(context, role)
    text = Definition.from_flat(settings.definition)
    facts = replace(text.model, weights=model.digest(context.pins), scorer=context.require("score").code)
    facts = replace(
        facts, in_memory=model.in_memory, reference_weights=reference.digest(context.pins) if reference else None
    )
    names = replace(text.labels, reference=reference.label if reference else None)
    definition = Definition(names, facts, text.settings).flat()
    own: dict[str, Any] = {"notes": release_notes(context), "model_file": model.file_facts(context.pins)}
    return context.new_step("evaluate", replace(settings, definition=definition, **own))


def _of_the_text(context: Context, role: str) -> Settings:
    """The settings that do not depend on the models."""
    config = context.config
    replies = (
        "sampled" if samples_replies(config, role) else "partly sampled" if samples_any_replies(config, role) else None
    )
    settings = fill(Settings, config, role, replies=replies)
    derived = Definition.from_flat(context.definition("score", settings) | _by_source(context))
    has_split = not evaluates_a_mixture(config) and config.eval_dataset.source != "task"
    split = context.data(role).split if has_split else None
    names = Labels(label_of(config.eval_dataset), split, config.protocol.name, recipe=config.recipe)
    return replace(settings, definition=replace(derived, labels=names).flat())


def _by_source(context: Context) -> dict[str, Any]:
    """The settings in which a mixture's sources differ, each as a mapping from a source's name to its value."""
    tokens = context.step("tokenize@eval")
    sources = [one.step for one in tokens.inputs if one.name == "sources"]
    each = [defining_values([step.settings for step in upstream_of([source])]) for source in sources]
    for index in tokens.settings.sampled:
        each[index]["sampled"] = True
    keys = dict.fromkeys(key for one in each for key in one)
    differing = [key for key in keys if any(one.get(key) != each[0].get(key) for one in each)]
    return {key: dict(zip(tokens.settings.sources, (one.get(key) for one in each), strict=True)) for key in differing}


def labels(context: Context) -> dict[str, Any]:
    """The fields of the result that no cache key holds: its labels, and the commands that repeat it."""
    config, models, is_named = context.config, context.models, context.config.name is not None
    original = models.reference_file.facts["original"] if models.reference_file else None
    return {
        "name": models.model_name(),
        "tags": config.tags or {},
        "size_label": config.size_bytes,
        "is_named": is_named,
        "is_fallback": models.names_a_commit and not is_named,
        "command": context.objects.call or model_command(context),
        "reference_command": original["command"] if original else reference_command(context),
        "reference_commit": original["commit"] if original else models.reference and models.reference.commit,
        "version": library_version("lmstages"),
    }


def all_labels(context: Context) -> dict[str, Any]:
    """The labels, and those that depend on the home."""
    own = {"source": context.models.model.source(context.home.root), "paths": shared_paths(context)}
    return labels(context) | own | {"own_notes": list(dict.fromkeys(context.warnings))}


STAGE = Stage(
    name="evaluate",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    after=("score",),
    libraries=("numpy", "tokenizers", "torch", "transformers"),
    keys=("name", "tags", "size_bytes"),
    labels=all_labels,
)
