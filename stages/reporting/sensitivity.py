"""The files and the summary that say which tensors lose the quality."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from stages.messages import printable
from stages.reporting.charts.canvas import render
from stages.reporting.columns import grouped
from stages.reporting.formats import write_rows
from stages.reporting.formatting import in_words
from stages.util.files import read_json

SHOWN = 10  # tensors, and layers, in the summary
FAR_OFF = 3  # the factor between an estimate and its measurement from which a note says so
Rows = list[dict[str, Any]]


def write_sensitivity(found: dict[str, Any], out: Path) -> dict[str, Any]:
    """Write the folder, and return the whole model's numbers and the notes."""
    tensors, experts = found["tensors"], found["experts"]
    tables = {
        "tensors": tensors,
        "layers": _sums(tensors, "layer"),
        "kinds": _sums(tensors, "kind"),
        "experts": experts,
    }
    for name, rows in tables.items():
        write_rows(out / f"{name}.csv", rows)
    for suffix, content in _heat_map(tensors).items():
        (out / f"heat_map.{suffix}").write_bytes(content)
    counts = {name: value for name, value in found.items() if name not in tables}
    counts |= {"kl_sum": sum(row["kl"] or 0 for row in tensors), "notes": _notes(found)}
    (out / "sensitivity.json").write_text(json.dumps(counts | tables, indent=1))  # keys keep the columns' order
    return counts


def _sums(tensors: Rows, key: str) -> Rows:
    sums = [
        {key: rows[0][key], **{name: sum(row[name] or 0 for row in rows) for name in ("parameters", "kl")}}
        for rows in grouped([row for row in tensors if row[key] is not None], lambda row: row[key])
    ]
    return sorted(sums, key=lambda row: -row["kl"])


def _notes(found: dict[str, Any]) -> list[str]:
    notes = []
    if unreached := [f"{one['expert']} of layer {one['layer']}" for one in found["experts"] if not one["tokens"]]:
        notes.append(
            f"No token reached {len(unreached)} of the {len(found['experts'])} experts, so this text says nothing "
            f"about them: expert {in_words(unreached)}. experts.csv has every count."
        )
    if unused := [row["tensor"] for row in found["tensors"] if row["kl"] is None and "experts" not in row["tensor"]]:
        notes.append(
            "These tensors have no estimate, since no gradient reaches a matrix product with them: "
            f"{in_words(unused, 3)}. The measured KL divergence of the whole model includes them."
        )
    if vectors := found["vectors"]:
        notes.append(
            f"Norms or biases differ from the reference's too, and have no rows: {in_words(vectors, 3)}. The measured "
            "KL divergence of the whole model includes them."
        )
    if found["dtype"] != "float32":
        notes.append(
            f"The reference ran in {found['dtype']}, whose rounding adds to each measured KL divergence. A reference "
            "in float32 avoids this."
        )
    elif far_off := [row["tensor"] for row in found["tensors"] if _is_far_off(row)]:
        notes.append(
            f"The estimate is off by more than a factor of {FAR_OFF} for {in_words(far_off, 3)}. Go by the measured "
            "values, and expect other estimates to be as far off."
        )
    return notes


def _is_far_off(row: dict[str, Any]) -> bool:
    return row["kl_measured"] is not None and not row["kl"] / FAR_OFF <= row["kl_measured"] <= row["kl"] * FAR_OFF


def _heat_map(tensors: Rows) -> dict[str, bytes]:
    """Layers by kinds. The embeddings and the head stand in a last column of their own."""
    from matplotlib.colors import LogNorm

    kinds = [row["kind"] for row in _sums(tensors, "kind")]
    layers = 1 + max((row["layer"] for row in tensors if row["layer"] is not None), default=0)
    grid = np.zeros((len(kinds), layers + 2))  # an empty column leaves room for the last layer's label
    for row in tensors:
        grid[kinds.index(row["kind"]), -1 if row["layer"] is None else row["layer"]] += row["kl"] or 0

    def draw(canvas: Any) -> None:
        axes, top = canvas.subplots(), grid.max() or 1
        shades = LogNorm(max(grid[grid > 0].min(initial=top / 10), top / 1000), top)
        cells = axes.pcolormesh(np.ma.masked_equal(grid, 0), cmap="YlOrRd", norm=shades, edgecolors="white")
        ticks = [*range(0, layers, 1 + layers // 33), layers + 1]
        axes.set_xticks(np.add(ticks, 0.5), [*ticks[:-1], "no layer"])
        axes.set_yticks(np.arange(len(kinds)) + 0.5, list(map(printable, kinds)))
        axes.set(ylim=(len(kinds), 0), xlabel="layer")
        canvas.colorbar(cells, label="estimated KL (nats)", format="{x:g}").ax.yaxis.set_minor_formatter("")

    title = "Estimated KL divergence of each kind of tensor in each layer"
    return render("heat_map", title, (5 + 0.2 * min(layers, 40), 1.8 + 0.25 * len(kinds)), draw, png=True).files


def sensitivity_tables(folder: Path) -> tuple[str, str]:
    """The tables of the top tensors, kinds and layers, and the sentences that say how far to trust them."""
    from tabulate import tabulate

    found = read_json(folder / "sensitivity.json")
    total = found["kl_sum"] or 1

    def short(value: float | None) -> str:
        return "" if value is None else f"{value:.2g}"

    rows = [
        [
            printable(row["tensor"]).removeprefix("model.").removesuffix(".weight"),
            f"{row['bits']:.3g}",
            short(row["kl"]) + f" [{short(row['kl_low'])}, {short(row['kl_high'])}]" * (row["kl_low"] is not None),
            short(row["kl_measured"]),
        ]
        for row in found["tensors"][:SHOWN]
        if row["kl"]
    ]
    tables = [tabulate(rows, ["tensor", "bits", "estimated KL [95%]", "measured"], disable_numparse=True)]
    for key in ("kind", "layer"):
        sums = [[printable(str(row[key])), short(row["kl"]), f"{row['kl'] / total:.0%}"] for row in found[f"{key}s"]]
        tables.append(
            tabulate(sums[: SHOWN if key == "kind" else 5], [key, "estimated KL", "of the sum"], disable_numparse=True)
        )
    trust = (
        f"With all {len(found['tensors'])} tensors swapped in, the measured KL divergence is "
        f"{found['kl_divergence']:.3g}, on {found['tokens_scored']:,} tokens. The estimates add up to "
        f"{found['kl_sum']:.3g}. Each is for one tensor alone, so use them to rank, and not as shares of the whole."
    )
    return "\n\n".join(tables), trust
