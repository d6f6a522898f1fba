"""Fetch or open a dataset's files, check them, and store their rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from stages.config.schema import KEYS, Config
from stages.corpus import download, groups
from stages.corpus.download import NAMED_FILES, write_lines, write_rows
from stages.corpus.sources import OWN_DATA, Located
from stages.corpus.unparsed import UnparsedRows
from stages.messages import printable
from stages.pipeline import detokenize, tokenize
from stages.pipeline.records import Counts, Provenance, Runtime, TextFacts
from stages.planning.context import Context
from stages.planning.datasets import (
    samples_any_replies,
)
from stages.planning.graph import declarations
from stages.planning.settings import fill
from stages.planning.stage import BOTH_ROLES, Need, Stage, Step
from stages.planning.unread_keys import is_set
from stages.store.segment_cache import Made, Task
from stages.util import segments
from stages.util.executor import Executor
from stages.util.external import External
from stages.util.files import digest_of
from stages.util.keys import DERIVED


@dataclass(frozen=True)
class Settings:
    """How the rows were chosen. `Inputs.rows` applies these settings, which are repeated here for the definition."""

    text_field: str | None
    lines: bool
    validation_share: float | None  # None unless rows are held out
    split_seed: int | None
    split_by_content: bool = False
    domain: str | None = None
    may_stay_unparsed: bool = field(default=False, metadata=DERIVED)  # since only drawn rows will be read


@dataclass(frozen=True)
class Inputs:
    rows: Located


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    source, unpacked = (inputs.rows.key, inputs.rows.local, out / "data"), out / "unpacked"
    if "by_file" in inputs.rows.key:
        counts = _write_by_file(inputs.rows, out, runtime)
    else:
        counts = (write_lines(*source, unpacked) if settings.may_stay_unparsed else None) or write_rows(*source)
    if origins := counts.pop("origins", None):
        origins.save(out)
    if rows := UnparsedRows.open(out / "data"):
        runtime.remember_md5(rows.path, md5 := counts.pop("md5"))
        if unpacked.exists():
            runtime.unpacked.add(unpacked, md5)
    TextFacts(counts["chat"], counts["ids"], counts["masked"], counts.get("choices", False)).save(out)
    known = (counts[name] for name in ("canonical", "notes", "empty_rows", "null_rows", "chat"))
    files = (out / "data" / name for name in ("values.npy", "offsets.npy", segments.INDEX))
    digest = digest_of([runtime.md5(path) for path in files if path.exists()])[:12]
    replace(Provenance(*known), shots=counts.get("shots"), rows_digest=digest).save(out)
    return counts


def _write_by_file(rows: Located, out: Path, runtime: Runtime) -> Counts:
    """Write a segment for each group of files. Only the groups that no earlier output has are read."""
    key, hold_out = rows.key, rows.key.get("hold_out")
    parts = groups.of_local_files(rows.files) if rows.files else groups.of_hub_files(key["files"])
    how = {name: value for name, value in key.items() if name not in ("contents", "files", "origin")}

    def read(some: list[groups.Group], highest: int | None) -> list[Made]:
        tasks = [Task([how, group.contents, highest], group.files, group.size) for group in some]
        work = partial(_write_group, key, rows.local, highest)
        return runtime.segments.make("Reading", work, tasks, runtime.executor)

    made = read(parts, highest := hold_out and download.highest_held(hold_out | {"at_least_one": False}, []))
    if hold_out and (lowest := download.highest_held(hold_out, [one.counts for one in made])) != highest:
        # No row is within the share, so the groups that have the lowest hash of all are read again to hold that out.
        again = [index for index, one in enumerate(made) if one.counts.get("lowest") == lowest]
        for index, one in zip(again, read([parts[index] for index in again], lowest), strict=True):
            made[index] = one
    reading = download.reading_for(key)
    for group, one in zip(parts, made, strict=True):
        reading.add(download.file_name(key, rows.local, group.files.start), one.counts["found"])
    download.check_has_text(key, rows.local, reading, any(one.counts["has_text"] for one in made), len(rows.names))
    counts = download.summarize(key, reading, [one.counts for one in made])
    runtime.segments.write(made, out)
    return counts


def _write_group(
    key: dict[str, Any], local: dict[str, Any], highest: int | None, files: slice, out: Path, _: Executor
) -> Counts:
    if "paths" in local:
        return download.write_group(key, {"paths": local["paths"][files]}, highest, out)
    return download.write_group(key | {"files": key["files"][files]}, {}, highest, out)


def plan_step(context: Context, role: str) -> Step:
    config, data = context.config, context.data(role)
    settings = fill(Settings, config, role, domain=data.dataset.domain if role == "eval" else None)
    if role == "train" and data.dataset.source not in OWN_DATA and data.located.key.get("text_field") == "text":
        text = detokenize.settings_for(config, role)
        is_drawn = text.documents == "rows" and not (text.detokenizer or text.train_rows)
        settings = replace(settings, may_stay_unparsed=is_drawn and tokenize.settings_for(config, role).defer)
    hold_out = data.located.key.get("hold_out", {})
    settings = replace(settings, split_by_content="by_content" in hold_out)
    if not hold_out:
        settings = replace(settings, validation_share=None, split_seed=None)
    rows = External(data.located, data.located.key, data.located.files, awaited=data.awaited)
    return context.new_step(f"download@{role}", settings, rows=rows)


def _also_reads(config: Config, role: str) -> list[str]:
    if role == "eval":
        return ["protocol"] if config.protocol.windows == "choices" else []  # it says how the rows are read
    return ["dataset.eval_split"] if config.dataset.source in OWN_DATA else []  # it decides which rows are held out


def _unread(context: Context, steps: list[Step]) -> Iterator[tuple[str, str]]:
    config, located = context.config, [step.externals["rows"].value for step in steps]

    def that_are_set(*names: str) -> list[str]:
        keys = (key for key in KEYS if key.rpartition(".")[2] in names and not key.startswith("protocol."))
        return [key for key in keys if is_set(config, key)]

    def counts(name: str) -> list[Any]:
        return [context.outputs.result(step, ()).counts.get(name) for step in steps]

    if not any("hold_out" in rows.key for rows in located):
        for key in that_are_set("validation_share", "split_seed", "split_by_content"):
            yield key, "no rows are held out"
    if config.protocol.windows == "choices" and all(step.name == "download@eval" for step in steps):
        yield from ((key, "the rows are questions") for key in that_are_set("detokenizer", "line_format"))
    if any(rows.names for rows in located):  # the user's own files
        for key in (key for key in that_are_set("lines") if not any(counts("read_by_line"))):
            yield key, "the files hold records, and not plain text"
        for key in (key for key in that_are_set("separator") if all(counts("chat"))):
            yield key, "the rows are conversations, which their template ends"
        for key in (key for key in that_are_set("separator", "detokenizer", "specials_as_text") if all(counts("ids"))):
            yield key, "the rows are ids"


def _review(context: Context, step: Step) -> None:
    warn_if_one_file_serves_both_roles(context, step)
    located = step.externals["rows"].value
    if located.names and located.key.get("hold_out", {}).get("keep") == "validation":
        counts = context.outputs.result(step, ()).counts
        context.warnings.append(
            f"Evaluation takes only the rows that are held out: {counts['rows']:,}, from "
            f"{_used(located, counts)}. To score every row, set dataset.eval_split=all."
        )


def warn_if_one_file_serves_both_roles(context: Context, step: Step, *, will_serve_both: bool = False) -> None:
    """Warn once a dataset's only file has been read for the other role too."""
    if not step.externals["rows"].value.shared:
        return
    other_role = "download@eval" if step.name == "download@train" else "download@train"
    record = context.outputs.stores[-1].runs(context.outputs.key(replace(step, declaration=declarations()[other_role])))
    context.pins.watch([] if record.exists() else [record])
    if will_serve_both or record.exists():
        name = Path(next(iter(step.externals["rows"].files), "The dataset")).name
        context.warnings.append(
            f"{name} serves both for calibration and for evaluation, which flatters a model calibrated on it. Set "
            "eval_dataset, or give a folder of files with train and test in their names."
        )


def _summary(step: Step, counts: dict[str, Any]) -> list[str]:
    located: Located = step.externals["rows"].value
    if not located.names:
        return []
    share = f" of {counts['rows_read']:,}" if "hold_out" in located.key else ""
    lines = [f"{counts['rows']:,}{share} rows, from {_used(located, counts)}"]
    for split, names in located.others.items():
        if names:
            what = split if split == "left out" else f"not read here, being the {split} split"
            lines.append(f"{what}: {_listed(names[:NAMED_FILES], len(names))}")
    return lines


def _used(located: Located, counts: dict[str, Any]) -> str:
    return _listed([f"{located.names[file]} ({rows:,})" for file, rows in counts["rows_by_file"]], counts["files_used"])


def _listed(first: list[str], count: int) -> str:
    return printable(", ".join(first)) + (f" and {count - len(first):,} more files" if count > len(first) else "")


STAGE = Stage(
    name="download",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    roles=BOTH_ROLES,
    per_role=True,
    libraries=("pyarrow",),
    keys=("replies",),
    needs={
        "replies": Need(samples_any_replies, "a dataset of prompts or conversations"),
        "dataset.text_field": Need(
            lambda config, role: role == "train" or config.protocol.windows != "choices",
            "rows of text; questions are read from context, choices and label",
        ),
        "dataset.eval_split": Need(
            lambda config, _: config.eval_dataset.source != "task",
            "another dataset; the harness chooses a task's split",
        ),
    },
    also_reads=_also_reads,
    unread=_unread,
    review=_review,
    summary=_summary,
)
