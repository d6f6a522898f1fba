"""`lmstages export`: write calibration samples or tokens in another tool's format, or a reference as one file."""

import shlex
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from stages.cli import stage
from stages.cli.sweep import make
from stages.config.overrides import Overrides, to_word
from stages.export import megatron, samples
from stages.messages import UserError, in_units, printable, say, warn, wrapped
from stages.run.request import Request
from stages.util.files import read_json
from stages.util.ray_cluster import disconnect_ray


def add_arguments(parser: ArgumentParser, name: str) -> None:
    formats = "dataset (for load_from_disk), text (for llama-imatrix), megatron, or reference (for reference=)"
    parser.add_argument("format", choices=["dataset", "text", "megatron", "reference"], metavar="FORMAT", help=formats)
    parser.add_argument("destination", metavar="PATH", help="the folder, the file, or the prefix of Megatron's files")
    parser.add_argument("--append-eod", action="store_true", help="megatron: end each document with EOS")
    stage.add_arguments(parser, name, _export, "FORMAT PATH ")


def _export(requests: list[Request], arguments: Namespace) -> None:
    destination, request = Path(arguments.destination).expanduser(), requests[0]
    forced: set[str] | None = set() if arguments.force else None
    if len(requests) > 1:
        raise UserError("An export has one destination, so each key takes one value.")
    if "=" in arguments.destination.split("/")[0]:
        raise UserError(f"Give the destination before the settings. If it is {destination}, write its full path.")
    if arguments.append_eod and arguments.format != "megatron":
        raise UserError("--append-eod is for the megatron format. For samples, use eos_between=true.")

    if arguments.format == "reference":
        _export_reference(stage.with_typed_dataset(request), destination, forced)
    elif arguments.format == "dataset":
        if destination.exists() and not (destination / "dataset_info.json").exists() and _occupied(destination):
            raise UserError(f"{destination} holds something other than a saved dataset. Name a new folder.")
        samples.to_dataset(make("sample", request, forced)[-1].folder).save_to_disk(destination)
    elif arguments.format == "text":
        command = samples.write_text(make("sample", request, forced)[-1].folder, destination)
        say(f"To make the importance matrix, run:\n  {command}")
    else:
        _export_megatron(request, destination, _eos(request) if arguments.append_eod else None, forced)
    disconnect_ray()
    print(destination)


def _export_megatron(request: Request, prefix: Path, eod: int | None, forced: set[str] | None) -> None:
    """Megatron blends datasets by weight itself, so each source of a mixture is written once, under its own prefix."""
    request = replace(request, given={"role": "train"} | request.given)
    blend = []
    for name, weight, overrides in request.ask("a mixture's sources", partial(_sources_of, request.checked)):
        source = replace(request, params={}, given=overrides | {"dataset.defer": False}, is_strict=False)
        blend += [f"{weight:g}", f"{prefix}-{quote(name, safe='')}"]
        megatron.write_megatron(make("tokenize", source, forced)[-1].folder, blend[-1], eod)
    if blend:
        say("Each source has files of its own. To train on the mixture, give Megatron:")
        say(f"  --data-path {shlex.join(blend)}")
    else:
        megatron.write_megatron(make("tokenize", request, forced)[-1].folder, prefix, eod)


def _sources_of(given: Overrides, context: Any, _: Any) -> list[Any]:
    """The name, weight and overrides of each source, if a mixture is to be trained on."""
    from stages.planning import unread_keys
    from stages.planning.datasets import source_names, trained_sources
    from stages.planning.stage import stage_named

    config, tokenize = context.config, stage_named("tokenize")
    if config.role != "train" or config.dataset.source != "mixture":
        return []
    unread_keys.refuse(tokenize, given, unread_keys.by_settings(given, context.models, tokenize))
    weighted = trained_sources(config, context.overrides, context.models.seqlen("train"))
    names = source_names([context.of_source(overrides).config.dataset for overrides, _ in weighted])
    return [[name, weight, overrides] for name, (overrides, weight) in zip(names, weighted, strict=True)]


def _export_reference(request: Request, destination: Path, forced: set[str] | None) -> None:
    from stages.export.reference import export_reference

    with redirect_stdout(sys.stderr):
        facts = export_reference(request, destination, forced)
    for note in facts["notes"]:
        warn(note)
    text = (
        f"{destination} has {in_units(destination.stat().st_size)}: the predictions of {facts['original']['label']} "
        f"for {facts['tokens']:,} tokens of {facts['evaluation']['definition']['dataset']}, and its head and "
        "tokenizer. It holds that text, so share it only if the text may be shared."
    )
    say(f"{wrapped(printable(text))}\nTo score a model against it, run:")
    say(f"  lmstages evaluate MODEL {to_word('reference', str(destination))}")


def _occupied(path: Path) -> bool:
    return not path.is_dir() or any(path.iterdir())


def _eos(request: Request) -> int:
    eos = read_json(replace(request, is_strict=False).make("tokenizer")[-1].folder / "specials.json")["eos"]
    if eos is None:
        raise UserError("This tokenizer has no EOS token. Leave out --append-eod.")
    return eos
