"""A block that can be pasted into a model card as it is. It is written for someone who downloads a file."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from stages.messages import printable
from stages.reporting import formats
from stages.reporting.advice import Advice, advice_on, runs_as_usual
from stages.reporting.charts.canvas import Chart
from stages.reporting.columns import Column, grouped
from stages.reporting.explanations import about_setting, about_text
from stages.reporting.formats import markdown_text
from stages.reporting.formatting import in_words, setting, type_shares
from stages.reporting.rows import Row
from stages.reporting.study import Study, how_it_ran
from stages.reporting.tables import Cell, Heading, Table, domain_table, main_table, usual_metrics
from stages.scoring.metrics import METRICS
from stages.scoring.run_options import RunOptions

_SIZES = ("size_bytes", "bits_per_weight")


def model_card(study: Study, metrics: list[str] | None, charts: list[Chart]) -> str:
    advice = advice_on(study)
    shown = _with_short_names(study, advice)
    tables = list(_tables(shown, advice, metrics))
    if advice:
        caches = (_kv_caches(study, advice, column) for column in study.columns)
        tables += [("KV cache types", table) for table in caches if table]
    notes = [note for note in study.notes if not note.startswith("The rows were not all run")]
    blocks = ["## Evaluation"]
    if advice:
        blocks = ["## Which file to take", f"**{markdown_text(advice.sentence)}**", *_table(advice.table)]
    for title, table in tables:
        blocks += [f"### {markdown_text(title)}", *_table(table)]
    blocks += ["### Notes", _bullets(notes)] if notes else []
    if advice:
        blocks += _files(advice) + _how_to_check(advice)
    return "\n\n".join(
        [*blocks, "<details><summary>Method</summary>", *_method(study, shown, advice, charts), "</details>\n"]
    )


def _with_short_names(study: Study, advice: Advice | None) -> Study:
    """The study in the order and under the names of the first table, without other KV caches."""
    names = advice.names if advice else {}
    others = [
        row for row in study.rows if row not in names and not row.is_reference and not _varies_a_file(row, advice)
    ]
    return replace(study, rows=[*study.references, *(replace(row, label=name) for row, name in names.items()), *others])


def _varies_a_file(row: Row, advice: Advice | None) -> bool:
    """Whether the row is one of the first table's files with another KV cache."""
    if advice is None or not runs_as_usual(replace(row, options=row.options | {"kv_cache": None})):
        return False
    return not runs_as_usual(row) and any(row.weights == one.weights for one in advice.names)


def _tables(shown: Study, advice: Advice | None, metrics: list[str] | None) -> Iterator[tuple[str, Table]]:
    """Each narrow table after the first, with its title."""
    tasks = [column for column in shown.columns if column.settings.get("windows") in ("choices", "passages")]
    sizes = [] if advice else list(_SIZES)
    for column in (column for column in shown.columns if column not in tasks and shown.rows_in(column)):
        if not advice or column is not advice.column or metrics:
            chosen = list(dict.fromkeys([*sizes, *(metrics or [*usual_metrics(column), "top1_agreement"])]))
            yield column.heading, main_table(shown, chosen, columns=[column])
        if (by_domain := domain_table(shown, column)).rows:
            is_first = advice and column is advice.column
            yield f"{'KL' if is_first else column.heading} by domain", _narrow(by_domain)
    if tasks:
        yield (
            "Tasks",
            main_table(shown, [*sizes, *dict.fromkeys(usual_metrics(one)[0] for one in tasks)], columns=tasks),
        )


def _narrow(by_domain: Table) -> Table:
    """The table without intervals and marks, and with a row for each domain if there are more domains than models."""
    rows = [[replace(one, is_best=False) if isinstance(one, Cell) else one for one in row] for row in by_domain.rows]
    names: list[str | Cell | None] = [heading.name for heading in by_domain.headings]
    if len(names) - 1 > len(rows):
        names, *rows = map(list, zip(["domain", *names[1:]], *rows, strict=True))
    return replace(by_domain, headings=[Heading(str(name)) for name in names], rows=rows, intervals=False)


def _kv_caches(study: Study, advice: Advice, column: Column) -> Table | None:
    """A row for each file that was scored with another cache, and a column for each type."""
    cells: dict[str, dict[str, Cell]] = {}
    for row in (row for row in study.rows if column in row.cells and not row.is_outdated):
        file = next(
            (one for one in advice.names if one.weights == row.weights and one.reference is row.reference), None
        )
        if file and (row is file or _varies_a_file(row, advice)) and "kl_divergence" in row.cells[column].metrics:
            kind = row.options["kv_cache"] or RunOptions.kv_cache
            cells.setdefault(advice.names[file], {})[str(kind)] = Cell("kl_divergence", row.cells[column].metrics)
    kinds = list(dict.fromkeys([str(RunOptions.kv_cache), *(kind for each in cells.values() for kind in each)]))
    names = [name for name in advice.names.values() if set(cells.get(name, ())) - {kinds[0]}]
    caption = f"KL divergence on {column.heading} with each type of KV cache. {kinds[0]} is llama.cpp's default."
    body: list[list[str | Cell | None]] = [[name, *map(cells[name].get, kinds)] for name in names]
    return Table(caption, list(map(Heading, ("file", *kinds))), body) if body else None


def _files(advice: Advice) -> list[str]:
    lines = []
    for row in advice.names:
        if file := next((result.model_file for result in row.results if result.model_file), None):
            hashes = ", ".join(f"`{digest}`" for digest in file["sha256"])
            what = markdown_text(
                f"{printable(row.name)}: {file['bytes']:,} bytes, {type_shares(Counter(file['types']))}."
            )
            lines.append(f"- {what}<br>SHA-256{' of its parts' * (len(file['sha256']) > 1)}: {hashes}")
    return ["### Files", "Each type's share is of the weights.", "\n".join(lines)] if lines else []


def _how_to_check(advice: Advice) -> list[str]:
    row = next(iter(advice.names))
    scores = row.cells[advice.column]
    if not scores.command.startswith("lmstages "):  # the model was in memory
        return []
    kl = Cell("kl_divergence", scores.metrics).text
    text = (
        f"With lmstages and these files, this gives the KL of {markdown_text(advice.names[row])}, {kl}. "
        "Another build of the engine, or another device, gives a slightly different number."
    )
    return ["### Check a number", text, formats.markdown_script([scores.command]).strip()]


def _method(study: Study, shown: Study, advice: Advice | None, charts: list[Chart]) -> list[str]:
    facts = list(dict.fromkeys(map(_about_reference, study.references)))
    for rows in grouped(study.rows, how_it_ran):
        subject = "Every model" if len(rows) == len(study.rows) else in_words([row.label for row in rows], 12)
        facts.append(f"{subject} {how_it_ran(rows[0])}.")
    facts += [f"{column.heading}: {about_text(column)}" for column in study.columns]
    facts += dict.fromkeys(
        f"{setting(key, column.settings.get(key))}: {about_setting(key, column.settings)}"
        for column in study.columns
        for key in column.named_keys
    )
    used = {*_SIZES[bool(advice) :], *(name for column in study.columns for name in usual_metrics(column))}
    used |= {"top1_agreement", "kl_p99"} if study.references else set()
    details = []
    if advice:
        chosen = [*usual_metrics(advice.column), "kl_p99"]
        details = _table(main_table(shown, chosen, True, [advice.column]))
    meanings = [f"{one.short or one.name}: {one.meaning}" for key, one in METRICS.items() if key in used]
    versions = sorted({result.version or "of an earlier release" for result in study.results})
    commands = [scores.command for row in study.rows for scores in row.cells.values() if not scores.prefix]
    return [
        *details,
        *(f"![{markdown_text(chart.title)}](figures/{chart.name}.png)" for chart in charts),
        _bullets([*facts, *meanings]),
        f"Measured with lmstages {in_words(versions)}, by these commands:",
        formats.markdown_script(list(dict.fromkeys(commands))).strip(),
    ]


def _table(table: Table) -> list[str]:
    caption = table.caption + " The best is bold." * any(cell.is_best for cell in table.cells)
    return [formats.markdown_grid(table), markdown_text(caption)]


def _about_reference(row: Row) -> str:
    commits = (result.reference_commit for scores in row.cells.values() for result in scores.results)
    results = (result for scores in row.cells.values() for result in scores.results)
    commit = next(filter(None, commits), None) or next(
        (one.weights for one in results if one.weights == row.weights and " revision=" in one.command), None
    )
    identity = f"at commit {commit}" if commit else f"whose weights have the digest {row.weights}"
    return f"The reference is {row.label if row.name.startswith('/') else row.name}, {identity}."


def _bullets(items: list[str]) -> str:
    return "\n".join(f"- {markdown_text(item)}" for item in items)
