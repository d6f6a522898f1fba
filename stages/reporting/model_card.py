"""A block that can be pasted into a model card as it is."""

from stages.reporting import formats
from stages.reporting.charts.canvas import Chart
from stages.reporting.columns import grouped
from stages.reporting.explanations import about_setting, about_text
from stages.reporting.formats import markdown_text
from stages.reporting.formatting import in_words, setting
from stages.reporting.rows import Row
from stages.reporting.study import Study, how_it_ran
from stages.reporting.tables import main_table, usual_metrics
from stages.scoring.metrics import METRICS

_SIZES = ("size_bytes", "bits_per_weight")
_AGAINST_A_REFERENCE = ("kl_divergence", "kl_p99", "top1_agreement")


def model_card(study: Study, metrics: list[str] | None, charts: list[Chart]) -> str:
    usual = [name for column in study.columns for name in usual_metrics(column)]
    table = main_table(study, list(dict.fromkeys([*_SIZES, *(metrics or usual), *_AGAINST_A_REFERENCE])))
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
    used = {one.metric for one in table.headings}
    meanings = [f"{one.short or one.name}: {one.meaning}" for key, one in METRICS.items() if key in used]
    notes = [note for note in study.notes if not note.startswith("The rows were not all run")]
    versions = sorted({result.version or "of an earlier release" for result in study.results})
    commands = [scores.command for row in study.rows for scores in row.cells.values() if not scores.prefix]
    blocks = [
        "## Evaluation",
        formats.markdown_grid(table),
        markdown_text(table.caption + " The best is bold." * any(cell.is_best for cell in table.cells)),
        *(f"![{markdown_text(chart.title)}](figures/{chart.name}.png)" for chart in charts),
        *(f"**{title}**\n\n{_bullets(items)}" for title, items in (("Notes", notes), ("Method", facts)) if items),
        f"**Metrics**\n\n{_bullets(meanings)}",
        f"Measured with lmstages {in_words(versions)}.",
        "<details><summary>Commands</summary>",
        formats.markdown_script(list(dict.fromkeys(commands))) + "\n</details>\n",
    ]
    return "\n\n".join(blocks)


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
