"""The command line that every stage shares."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from stages.cli import dvc
from stages.cli.errors import run_command
from stages.cli.sweep import make_each
from stages.config.overrides import from_params, from_words
from stages.config.schema import GROUPS, KEYS
from stages.keys import Kind
from stages.request.request import Request
from stages.store.home import Home
from stages.worker import collect_less_often

Action = Callable[[list[Request], argparse.Namespace], None]


def main(
    stage: str, description: str | None, action: Action | None = None, flags: dict[str, dict[str, Any]] | None = None
) -> None:
    """`action` replaces `make_each`, and `flags` are the options that only this command has."""
    parser = argparse.ArgumentParser(f"python -m stages.{stage}", description=description, add_help=False)
    for flag, options in (flags or {}).items():
        parser.add_argument(flag, **options)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="applied after those in params.yaml")
    parser.add_argument("-m", "--multirun", action="store_true", help="run each combination: seed=0,1 dataset=ptb,c4")
    parser.add_argument("--defaults", action="store_true", help="ignore the project's params.yaml and conf/")
    parser.add_argument("--force", action="store_true", help="compute the stage again, even if it is cached")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the composed configuration and stop")
    parser.add_argument("-h", "--help", action="store_true", help="print this help and stop")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # --cfg always resolves
    parser.add_argument("--dvc", nargs="?", const="", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()

    def work() -> None:
        if arguments.dvc is not None:
            dvc.run_step(f"{stage}@{arguments.dvc}" if arguments.dvc else stage)
            return
        if arguments.help:
            print(parser.format_help(), _keys_help(), sep="\n")
            return
        requests = requests_from(arguments.overrides, sweep=arguments.multirun, defaults=arguments.defaults)
        if arguments.cfg:
            print("".join(map(_composed, requests)), end="")
        elif action:
            action(requests, arguments)
        else:
            make_each(stage, requests, arguments)

    collect_less_often()
    run_command(work)


def requests_from(words: Sequence[str], *, sweep: bool = False, defaults: bool = False) -> list[Request]:
    home = Home.find()
    params = {} if defaults else from_params(home.params)
    each = from_words(words, sweep=sweep)
    return [Request(home, given, params, package_defaults=defaults, is_strict=True) for given in each]


def _keys_help() -> str:
    from stages.config.compose import Conf

    conf = Conf.read(Home.find().conf)
    lines = ["keys (each dataset. key also exists under eval_dataset.):"]
    for name, key in KEYS.items():
        if name.startswith("eval_dataset."):
            continue
        choices = conf.options(name) if name in (*GROUPS, "recipe") else key.rules.choices
        line = f"  {name:<29}{key.rules.help}"
        if choices:
            line += f": {', '.join(choices)}"
        if key.rules.kind is not Kind.DEFINING:
            line += f" ({key.rules.kind.value})"
        lines.append(line)
    return "\n".join([*lines, "", "`--cfg job` shows their values."])


def _composed(request: Request) -> str:
    import yaml

    from stages.config.compose import Conf, combine, compose

    conf = Conf.read(None if request.package_defaults else request.home.conf)
    return yaml.safe_dump(asdict(compose(conf, combine(conf, request.params, request.given))), sort_keys=False)
