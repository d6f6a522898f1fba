"""Choose each tensor's type for a target size, from the prices. This takes seconds, and loads no model."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stages.allocation.choice import Target, allocate, check_is_reachable
from stages.allocation.format import ALLOCATION, Format, Layout, format_named
from stages.config.schema import Config, bytes_in
from stages.messages import UserError
from stages.pipeline import prices
from stages.pipeline.records import Counts, Runtime
from stages.planning.context import Context
from stages.planning.stage import Input, Stage, Step
from stages.reporting.allocation import write_allocation
from stages.util.files import read_json


@dataclass(frozen=True)
class Settings:
    target: Target
    target_format: str
    format_code: str


@dataclass(frozen=True)
class Inputs:
    prices: Path


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    found = read_json(inputs.prices / prices.FILE)
    allocation = allocate(settings.target, Layout(**found["layout"]), found["prices"])
    allocation["notes"] += found["notes"]
    write_allocation(allocation, out / ALLOCATION)
    format_named(settings.target_format).write_types({row["tensor"]: row["type"] for row in allocation["tensors"]}, out)
    for path in inputs.prices.iterdir():
        if path.name not in (prices.FILE, "manifest.json"):
            runtime.link(path, out / path.name)
    return {"notes": allocation["notes"]}


def plan_step(context: Context, role: str) -> Step:
    config = context.config
    target = _target(config, format_named(config.target_format))
    settings = Settings(target, config.target_format, prices.format_code(config))
    return context.new_step("allocate", settings, [Input("prices", context.require("prices"), ("",))])


def _target(config: Config, kind: type[Format]) -> Target:
    forms = f"bytes as 4.5GB, bits a weight as 4.25bpw, or one of the stock types {', '.join(kind.STOCK)}"
    if not (label := (config.target_size or "").strip()):
        raise UserError(f"allocate needs target_size: {forms}.")
    known = {name.lower(): name for name in kind.TYPES}
    types = _words(config.types)
    if unknown := [name for name in types or [] if name.lower() not in known]:
        raise UserError(f"types has {unknown[0]!r}; choose from {', '.join(kind.TYPES)}.")
    limits = {
        "types": types and sorted({known[name.lower()] for name in types}),
        "keep_stock": _words(config.keep_stock),
    }
    if stock := next((name for name in kind.STOCK if name.lower() == label.lower()), None):
        return Target(stock, stock=stock, **limits)  # type: ignore[arg-type]
    if (match := re.fullmatch(r"(\d+\.?\d*)\s*bpw", label.lower())) and float(match[1]):
        return Target(label, bits=float(match[1]), **limits)  # type: ignore[arg-type]
    with suppress(UserError):
        return Target(label, file_bytes=bytes_in(label), **limits)  # type: ignore[arg-type]
    raise UserError(f"target_size is {label!r}. Write {forms}.")


def _words(text: str | None) -> list[str] | None:
    return re.findall(r"[^\s,\[\]'\"]+", text or "") or None


def _check_before_the_model_runs(context: Context, step: Step) -> None:
    """Refuse a size that cannot be reached, and a file or a quantizer that will not do, before hours of work."""
    priced = step.input("prices").step
    unfinished = (one for one in priced.upstream() if one.models and not context.outputs.find(one, ()))
    if next(unfinished, None):
        check_is_reachable(step.settings.target, priced.externals["format"].value.layout())


STAGE = Stage(
    name="allocate",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    after=("prices",),
    roles=("train",),
    libraries=("matplotlib",),
    keys=("target_size", "types", "keep_stock"),
    ignores=prices.STAGE.ignores,
    check=_check_before_the_model_runs,
)
