"""The files and the summary of an allocation, and the table of the experts that calibration reached."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from stages.messages import in_units, printable
from stages.reporting.charts.canvas import COLOURS, fit_scale, render
from stages.reporting.formats import write_rows
from stages.reporting.formatting import in_words, type_shares


def write_allocation(allocation: dict[str, Any], path: Path) -> None:
    """Write the JSON file at `path`, and the table and the chart beside it."""
    path.write_text(json.dumps(allocation, indent=1))  # keys keep the columns' order
    write_rows(path.with_name("tensors.csv"), allocation["tensors"])
    for suffix, content in _chart(allocation).items():
        path.with_name(f"kl_by_size.{suffix}").write_bytes(content)


def write_experts(experts: list[dict[str, Any]], few_tokens: int, out: Path) -> list[str]:
    """Write experts.csv for a mixture, and return a note if the samples hardly reached some experts."""
    write_rows(out / "experts.csv", experts)
    rare = sorted((one for one in experts if one["tokens"] < few_tokens), key=lambda one: one["tokens"])
    if not rare:
        return []
    places = [f"{one['expert']} of layer {one['layer']}" for one in rare]
    return [
        f"Fewer than {few_tokens} tokens reached {len(rare)} of the {len(experts)} experts, and none reached "
        f"{sum(not one['tokens'] for one in rare)} of those: expert {in_words(places, 4)}. experts.csv has every "
        "count. Use more samples, or more varied ones."
    ]


def allocation_summary(allocation: dict[str, Any]) -> str:
    from tabulate import tabulate

    stock, shares = allocation["stock"], Counter[str]()
    named = (("allocated", allocation), (f"stock {stock['name']}", stock))
    rows = [[name, in_units(one["bytes"]), f"{one['bits']:.2f}", f"{one['kl']:.2g}"] for name, one in named]
    for row in allocation["tensors"]:
        shares[row["type"]] += row["parameters"]
    heading = [f"target_size={printable(allocation['target_size'])}", "size", "bits a weight", "estimated KL"]
    return f"{tabulate(rows, heading, disable_numparse=True)}\n\nShares of the weights: {type_shares(shares)}."


def _chart(allocation: dict[str, Any]) -> dict[str, bytes]:
    stock = sorted(allocation["stock_types"], key=lambda one: one["bytes"])
    limit = 1.02 * max(stock[-1]["bytes"], allocation["bytes"])
    curve = [one for one in allocation["curve"] if one["bytes"] <= limit and one["kl"] > 0]
    unit, name = (1e9, "GB") if limit > 2e9 else (1e6, "MB")

    def points(entries: list[dict[str, Any]]) -> np.ndarray:
        return np.array([(one["bytes"] / unit, one["kl"]) for one in entries]).reshape(-1, 2).T

    def draw(canvas: Any) -> None:
        axes = canvas.subplots()
        axes.plot(*points(curve), color=COLOURS[0], label="the best allocation of each size")
        axes.plot(*points(stock), "o", color=COLOURS[1], markersize=4, label="stock types")
        axes.plot(*points([allocation]), "*", color=COLOURS[0], markersize=12, label="this allocation")
        fit_scale(axes, "y", [one["kl"] for one in (*curve, *stock)])
        axes.set(xlabel=f"size ({name})", ylabel="estimated KL (nats)")
        axes.margins(x=0.1)
        axes.grid()
        axes.legend()
        labelled: list[np.ndarray] = []  # a label that would cover another is left out
        for one in sorted(stock, key=lambda one: (one["name"] != allocation["stock"]["name"], "_M" not in one["name"])):
            axes.autoscale_view()
            place = (axes.transData + axes.transAxes.inverted()).transform(point := points([one])[:, 0])
            if not any((abs(place - other) < (0.09, 0.035)).all() for other in labelled):
                axes.annotate(one["name"], point, (4, 2), textcoords="offset points", fontsize=7)
                labelled.append(place)

    return render("kl_by_size", "Estimated KL divergence against the size of the file", (7, 4.5), draw, png=True).files
