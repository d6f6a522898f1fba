"""`lmstages allocate`: choose each tensor's type for a size, and have the format's own quantizer write the file."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from stages.api import quantizer_of, with_target_format
from stages.cli import stage
from stages.cli.sweep import each_output, write_outputs
from stages.config.overrides import to_word
from stages.messages import UserError, in_units, printable, say, wrapped
from stages.run.request import Request
from stages.util.files import read_json

_OF_THE_REFERENCE = ("reference", "reference_revision", "tokenizer", "trust_remote_code")


def add_arguments(parser: ArgumentParser, name: str) -> None:
    stage.add_out(parser, "also copy the types, the imatrix and the chart to this folder")
    text = "run the quantizer, and write this file or folder; with several sizes, each is added to its name"
    parser.add_argument("--quantize", type=lambda name: Path(name).expanduser(), metavar="PATH", help=text)
    stage.add_arguments(parser, name, _allocate, "BF16.gguf|mlx ")


def _allocate(requests: list[Request], arguments: Namespace) -> None:
    from stages.allocation.format import ALLOCATION, check_is_new
    from stages.reporting.allocation import allocation_summary

    requests = list(map(with_target_format, requests))
    destinations = _destinations(requests, arguments.quantize) if arguments.quantize else {}
    for path in destinations.values():
        check_is_new(path)
    made = []
    for request, output in each_output("allocate", requests, arguments):
        made.append((request, output))
        say(f"\n{allocation_summary(read_json(output.folder / ALLOCATION))}")
        if destination := destinations.get(id(request)):
            say(f"Quantizing to {printable(str(destination))}")
            size = quantizer_of(request).quantize(output.folder, destination)
            say(f"It has the chosen types, and {size:,} bytes ({in_units(size)}).")
    folders = write_outputs(made, arguments.out) if arguments.out else [output.folder for _, output in made]
    if destinations:
        say(f"\nTo measure the gain, add the stock file to this command:\n  {_evaluation(requests[0], destinations)}")
    else:
        commands = [
            quantizer_of(request).shell_command(folder) for (request, _), folder in zip(made, folders, strict=True)
        ]
        say("\n  ".join(["\nTo write the model, add --quantize PATH, or run:", *commands]))
    say(wrapped("\nEvery tensor is in tensors.csv, and kl_by_size.png shows the other sizes, in:"))
    print("\n".join(map(str, folders)))


def _destinations(requests: list[Request], path: Path) -> dict[int, Path]:
    """The path for each request, by the request's identity."""
    if len(requests) == 1:
        return {id(requests[0]): path}
    sizes = ["".join(str(request.given.get("target_size")).split()) for request in requests]
    if len(set(sizes)) < len(requests):
        raise UserError("--quantize writes one file for each target_size, so every other key takes one value.")
    stem, suffix = (path.stem, path.suffix) if path.suffix.lower() == ".gguf" else (path.name, "")
    return {id(one): path.with_name(f"{stem}-{size}{suffix}") for one, size in zip(requests, sizes, strict=True)}


def _evaluation(request: Request, destinations: dict[int, Path]) -> str:
    """WikiText-2's test split is in no calibration set, and the built-in prompts have a half for evaluation."""
    given = request.params | request.given
    given = given if given.get("reference") else given | {"reference": given.get("model")}
    keys = [to_word(key, given[key]) for key in _OF_THE_REFERENCE if given.get(key)]
    dataset = "dataset=prompts" if given.get("dataset") == "prompts" else "dataset=wikitext2"
    return " ".join(["lmstages evaluate", *(shlex.quote(str(one)) for one in destinations.values()), *keys, dataset])
