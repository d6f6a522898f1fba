"""Writes the manual's tables of keys and metrics from their declarations. `make manual` runs it."""

import re
from dataclasses import MISSING

from stages.config.schema import KEYS
from stages.scoring.metrics import METRICS
from stages.util.keys import Kind
from tests.projects import ROOT

PAGES = [ROOT / "docs/configuration.md", ROOT / "docs/protocols.md"]
_BLOCK = re.compile(r"(<!-- generated: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_OF_GROUPS = {"dataset": "pydocs", "eval_dataset": None, "protocol": None}  # their defaults are in conf/config.yaml


def key_table(prefix="", kind=None):
    rows = []
    for name, key in KEYS.items():
        if name.rpartition(".")[0] == prefix and kind in (None, key.rules.kind):
            choices = ", ".join(f"`{choice}`" for choice in key.rules.choices)
            meaning = re.sub(r"<\w+>", r"`\g<0>`", key.rules.help) + f": {choices}" * bool(choices)
            rows.append([f"`{name}`", meaning, _as_typed(_OF_GROUPS.get(name, key.default))])
    return _table(["Key", "Meaning", "Default"], rows)


def metric_table(*, needs_reference):
    chosen = {name: metric for name, metric in METRICS.items() if metric.needs_reference == needs_reference}
    return _table(
        ["Metric", "Meaning"], [[f"`{name}`", one.meaning.replace("||", "‖")] for name, one in chosen.items()]
    )


def _as_typed(value):
    if isinstance(value, str):
        return f"`{value.encode('unicode_escape').decode()}`"
    return "" if value is MISSING else str(value).lower().replace("none", "null")


def _table(headings, rows):
    lines = ["| " + " | ".join(row) + " |\n" for row in (headings, *rows)]
    return "".join([lines[0], "|---" * len(headings) + "|\n", *lines[1:]])


TABLES = {
    "keys": key_table(kind=Kind.DEFINING),
    "labels": key_table(kind=Kind.LABEL),
    "ways of running": key_table(kind=Kind.RUNNING),
    "dataset keys": key_table("dataset"),
    "protocol keys": key_table("protocol"),
    "metrics": metric_table(needs_reference=False),
    "metrics against a reference": metric_table(needs_reference=True),
}


def regenerated(page):
    return _BLOCK.sub(lambda block: f"{block[1]}\n{TABLES[block[2]]}\n{block[3]}", page.read_text("utf-8"))


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page), "utf-8")
