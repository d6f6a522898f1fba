"""Make calibration samples or tokens, and write them in another tool's format."""

import argparse
from dataclasses import replace
from pathlib import Path

from stages.cli.errors import run_command
from stages.cli.stage import requests_from
from stages.cli.sweep import make
from stages.export import megatron, samples
from stages.files import read_json
from stages.messages import UserError, say


def main() -> None:
    parser = argparse.ArgumentParser("python -m stages.export", description=__doc__)
    parser.add_argument(
        "format",
        choices=["dataset", "text", "megatron"],
        help="dataset: a folder for datasets.load_from_disk; text: a file for llama-imatrix; megatron: .bin and .idx",
    )
    parser.add_argument("destination", help="the folder, the file, or the prefix of the two files")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as for the stage commands")
    parser.add_argument("--append-eod", action="store_true", help="megatron: end each document with the EOS token")
    arguments = parser.parse_intermixed_args()
    destination, settings = Path(arguments.destination).expanduser(), arguments.settings

    if "=" in arguments.destination.split("/")[0]:
        raise UserError(f"Give the destination before the settings. If it is {destination}, write its full path.")
    if arguments.append_eod and arguments.format != "megatron":
        raise UserError("--append-eod is for the megatron format. For samples, use eos_between=true.")

    if arguments.format == "dataset":
        if destination.exists() and not (destination / "dataset_info.json").exists() and _occupied(destination):
            raise UserError(f"{destination} holds something other than a saved dataset. Name a new folder.")
        samples.to_dataset(_folder("sample", settings)).save_to_disk(destination)
    elif arguments.format == "text":
        command = samples.write_text(_folder("sample", settings), destination)
        say(f"To make the importance matrix, run:\n  {command}")
    else:
        eod = _eos(settings) if arguments.append_eod else None
        megatron.write_megatron(_folder("tokenize", ["role=train", *settings]), destination, eod)
    print(destination)


def _folder(stage: str, settings: list[str]) -> Path:
    (request,) = requests_from(settings)
    return make(stage, request)[-1].folder


def _occupied(path: Path) -> bool:
    return not path.is_dir() or any(path.iterdir())


def _eos(settings: list[str]) -> int:
    (request,) = requests_from(settings)
    eos = read_json(replace(request, is_strict=False).make("tokenizer")[-1].folder / "specials.json")["eos"]
    if eos is None:
        raise UserError("This tokenizer has no EOS token. Leave out --append-eod.")
    return eos


if __name__ == "__main__":
    run_command(main)
