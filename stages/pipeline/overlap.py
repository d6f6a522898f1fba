"""Find an evaluation text in a training corpus, in runs of 13 tokens, and name the files and rows that hold it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stages.config.schema import Config
from stages.corpus.origins import FILE as ORIGINS
from stages.corpus.origins import Origins
from stages.messages import UserError, printable
from stages.pipeline import detokenize
from stages.pipeline.records import Counts, Provenance, Runtime
from stages.planning.context import Context
from stages.planning.datasets import label_of
from stages.planning.settings import eval_draws
from stages.planning.stage import BOTH_ROLES, Input, Reasons, Stage, Step
from stages.reporting.formats import to_csv
from stages.result.overlap import record_corpus_overlap
from stages.result.result import corpus_sentence
from stages.result.store import ResultStore
from stages.store.segment_cache import Task
from stages.tokens.tokenizer import Tokenizer
from stages.util.executor import Executor
from stages.util.external import External
from stages.util.files import digest_of, json_bytes
from stages.util.ragged import Ragged
from stages.util.segments import Segments
from stages.windows.grams import GRAM
from stages.windows.search import TextGrams

SHOWN_ROWS = 5
PASSAGE_TOKENS = 50  # a shorter run may be a stock phrase
COLUMNS = ["file", "row", "grams", "longest_run", "excerpt"]


@dataclass(frozen=True)
class Settings:
    corpus: str  # the labels of the two
    text: str


@dataclass(frozen=True)
class Inputs:
    rows: Path
    corpus: Path  # its ids, with the rows apart
    text: Path
    tokenizer: Tokenizer
    files: list[str]  # the names of the corpus's


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    corpus, text = Provenance.load(inputs.corpus), Provenance.load(inputs.text)
    if corpus.tokenizer != text.tokenizer:
        raise UserError("The corpus and the text have different tokenizers. Set slow_tokenizer to true or false.")
    ids, choices = Ragged.open(inputs.text / "data"), inputs.text / "data/choices.npy"
    questions = np.load(choices)[:, 0] if choices.exists() else None
    if not len(grams := TextGrams(ids, np.arange(len(ids)) if text.chat else questions)):
        raise UserError(f"{settings.text} has no document of 13 tokens or more, so it cannot be searched for.")

    rows, runs = _search(grams, inputs, out, runtime)
    is_found = grams.are_found(runs)
    files, numbers = Origins.load(inputs.rows).places(rows[:, 0])
    spell = inputs.tokenizer.decoder().spell
    table: list[list[Any]] = [
        [inputs.files[file] if inputs.files else settings.corpus, number + 1, count, longest, _excerpt(ids, at, spell)]
        for file, number, (_, count, longest, at) in zip(files.tolist(), numbers.tolist(), rows.tolist(), strict=True)
    ]
    table.sort(key=lambda row: (-row[3], -row[2]))
    (out / "rows.csv").write_text(to_csv([COLUMNS, *table]), "utf-8")
    finding: dict[str, Any] = {
        "corpus": settings.corpus,
        "corpus_digest": corpus.text,
        "corpus_tokens": corpus.tokens,
        "text": settings.text,
        "text_digest": text.rows_digest,
        "grams": len(grams),
        "grams_found": int(is_found.sum()),
        "of_text": float(is_found.mean()),
        "rows": len(rows),
        "files": len(set(files.tolist())),
        "longest_run": int(rows[:, 2].max(initial=0)),
        "passages": int((rows[:, 2] >= PASSAGE_TOKENS).sum()),
    }
    if questions is not None and grams.questions is not None:
        finding["questions"] = len(np.unique(questions))
        finding["questions_checked"] = len(np.unique(grams.questions))
        found = np.unique(grams.questions[is_found], return_counts=True)
        finding["questions_found"] = len(found[0])
        (out / "questions.csv").write_text(to_csv([["question", "grams"], *np.stack(found, 1).tolist()]), "utf-8")
    (out / "overlap.json").write_bytes(json_bytes(finding))
    return {"finding": finding, "first_rows": table[:SHOWN_ROWS], "notes": corpus.notes + text.notes}


def _search(grams: TextGrams, inputs: Inputs, out: Path, runtime: Runtime) -> tuple[np.ndarray, list[list[int]]]:
    """The `rows` and `found` of `TextGrams.search`, for the whole corpus."""
    if segments := Segments.open(inputs.corpus / "data"):
        text = digest_of({path.name: runtime.md5(path) for path in sorted((inputs.text / "data").iterdir())})
        tasks = [Task([text, one.segments[0].md5], one, one.size) for one in segments.each()]
        made = runtime.segments.make("Searching", partial(_search_in, grams), tasks, runtime.executor)
        runtime.segments.write_keys(made, out)
        found, firsts = [one.counts for one in made], segments.first_rows
    else:
        found, firsts = [grams.search(Ragged.open(inputs.corpus / "data"))], [0]
    rows = [
        [first + row, *rest] for first, one in zip(firsts, found, strict=True) for row, *rest in one.get("rows", [])
    ]
    return np.array(rows, np.int64).reshape(-1, 4), [run for one in found for run in one.get("found", [])]


def _search_in(grams: TextGrams, segment: Segments, _: Path, __: Executor) -> Counts:
    return grams.search(segment.documents())


def _excerpt(ids: Ragged, start: int, spell: Any) -> str:
    text = b"".join(map(spell, ids.values[start : start + GRAM].tolist())).decode(errors="ignore")
    return " ".join(text.split())


def plan_step(context: Context, role: str) -> Step:
    config = context.config
    if "mixture" in (config.dataset.source, config.eval_dataset.source):
        raise UserError("A mixture has no rows of its own. Run overlap for each of its sources.")
    if config.eval_dataset.encoding != "tokenizer" or config.dataset.encoding != "tokenizer":
        raise UserError("overlap counts runs of a model's tokens. Set dataset.encoding=tokenizer.")
    apart = {"dataset.documents": "rows", "dataset.defer": False, "dataset.sampler": "stream"}
    by_row, files = context.of_source(context.overrides | apart), ("data", "provenance.json")
    corpus = by_row.require("tokenize@train")
    if eval_draws(config):
        text = context.require("chunk@eval")
    else:  # a run across our own separator would be in no copy of the text
        text = context.of_source({"eval_dataset.documents": "rows"} | context.overrides).require("tokenize@eval")
    inputs = [
        Input("rows", by_row.require("download@train"), (ORIGINS,)),
        Input("corpus", corpus, files),
        Input("text", text, files),
        replace(corpus.input("tokenizer"), listed=False),
    ]
    names = by_row.data("train").located.names
    corpus_name, text_name = label_of(config.dataset), label_of(config.eval_dataset)
    if text_name == corpus_name:
        text_name = f"the {context.data('eval').split} split of {text_name}"
    if detokenize.settings_for(config, "eval").detokenizer:
        text_name += " (detokenized)"
    settings = Settings(corpus_name, text_name)
    return context.new_step("overlap", settings, inputs, files=External(names, digest_of(names)))


def _ignores(config: Config) -> Reasons:
    reasons = dict.fromkeys(["role", "chunker", "eos_between", "dataset.sampler"], "it searches all the rows")
    if config.dataset.documents != "rows":
        reasons["dataset.documents"] = "it keeps the corpus's rows apart, so that it can name them"
    return reasons.items()


def _review(context: Context, step: Step) -> None:
    record_corpus_overlap(ResultStore(context.outputs.stores), context.outputs.result(step, ()).counts["finding"])


def _summary(step: Step, counts: Counts) -> Iterator[str]:
    finding = counts["finding"]
    yield printable(corpus_sentence(finding))
    if unchecked := finding.get("questions", 0) - finding.get("questions_checked", 0):
        yield f"{unchecked:,} more questions have no run of 13 tokens of their own, and could not be checked."
    if finding["rows"]:
        yield (
            f"Rows that hold any: {finding['rows']:,}, in {finding['files']:,} of the files. Rows with a run of "
            f"{PASSAGE_TOKENS} tokens or more: {finding['passages']:,}. rows.csv lists all, the longest run first:"
        )
    for file, row, _, longest, excerpt in counts["first_rows"]:
        yield printable(f"  {file}, row {row:,}: {longest:,} tokens, from “{excerpt}”")


STAGE = Stage(
    name="overlap",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    after=("tokenize",),
    roles=BOTH_ROLES,
    libraries=("numpy",),
    also_reads=lambda config, _: ["seqlen"] if eval_draws(config) else [],
    ignores=_ignores,
    review=_review,
    summary=_summary,
)
