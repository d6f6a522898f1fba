"""The arguments that every stage's command takes, and the requests that they make."""

import os
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from stages.cli import dvc, help
from stages.cli.project import request_in
from stages.cli.sweep import make_each
from stages.config.overrides import from_words
from stages.messages import VERBOSE, UserError
from stages.run.request import Request
from stages.store.home import Home
from stages.util.out_folder import check_out_folder

Action = Callable[[list[Request], Namespace], None]
# The short help leaves these out, and --help-all lists them.
_MORE_FLAGS = {
    ("--force",): "compute the stage again, even if it is cached",
    ("-m", "--multirun"): "split every key's value at its commas, a name's or a tag's too",
    ("--defaults",): "ignore the project's params.yaml and conf/",
}


def add_arguments(parser: ArgumentParser, name: str, action: Action | None = None, operands: str = "") -> None:
    """`action` takes the place of making the stage. `operands` are what the usage line shows before the keys."""
    parser.usage = f"%(prog)s {operands or '[MODEL ...] ' * help.COMMANDS[name].takes_models}[key=value ...] [options]"
    parser.add_argument("overrides", nargs="*", help=SUPPRESS)
    if action is None:
        add_out(parser, "also copy the output to this folder")
    if name == "download":
        parser.add_argument("--weights", action="store_true", help="also fetch the model and the reference")
    parser.add_argument("-v", "--verbose", action="store_true", help="show each stage, and every setting")
    parser.add_argument("--help-all", action="store_true", help="list every key and option")
    for flags in _MORE_FLAGS:
        parser.add_argument(*flags, action="store_true", help=SUPPRESS)
    parser.add_argument("-c", "--cfg", choices=["job"], help=SUPPRESS)
    parser.add_argument("--dvc", nargs="?", const="", help=SUPPRESS)
    action = action or (_download if name == "download" else partial(make_each, name))
    parser.set_defaults(run=partial(_run, parser, name, action), takes_keys=True)


def add_out(parser: ArgumentParser, text: str) -> None:
    parser.add_argument("--out", type=lambda name: Path(name).expanduser().absolute(), metavar="DIR", help=text)


def _run(parser: ArgumentParser, stage: str, action: Action, arguments: Namespace) -> None:
    if arguments.verbose:
        os.environ[VERBOSE] = "1"
    if arguments.help_all:
        more = {", ".join(flags): text for flags, text in _MORE_FLAGS.items()}
        more["--cfg job"] = "print the composed configuration and stop"
        print(parser.format_help() + "".join(f"  {flag:<16}{text}\n" for flag, text in more.items()))
        print(help.all_keys())
    elif arguments.dvc is not None:
        dvc.run_step(f"{stage}@{arguments.dvc}" if arguments.dvc else stage)
    elif arguments.cfg:
        print("".join(map(_composed, _requests(stage, arguments))), end="")
    else:
        if getattr(arguments, "out", None) and stage != "report":  # a report may share a paper's folder
            check_out_folder(arguments.out)
        action(_requests(stage, arguments), arguments)


def _requests(stage: str, arguments: Namespace) -> list[Request]:
    """A request for each combination of the models and of the keys' values."""
    words = arguments.overrides
    command, operands = help.COMMANDS[stage], [word for word in words if "=" not in word or os.path.exists(word)]
    models = operands if command.takes_models else []
    arguments.folders = operands if stage == "report" else []
    each = from_words([word for word in words if word not in models + arguments.folders], split_all=arguments.multirun)
    if models and "model" in each[0]:
        raise UserError(f"{models[0]!r} is taken for a model, but model= is set too. Give the models in one way.")
    if any(model.endswith(".gguf") for model in models):
        from stages.util.gguf_file import models_among

        models = models_among(models)
    each = [{"model": model} | given for model in dict.fromkeys(models) for given in each] or each
    home = Home.find()
    request = Request(home, {}, package_defaults=True) if arguments.defaults or arguments.folders else request_in(home)
    requests = [replace(request, given=given, is_strict=True) for given in each]
    return [
        with_typed_dataset(one) if command.evaluates or one.given.get("role") == "eval" else one for one in requests
    ]


def with_typed_dataset(request: Request) -> Request:
    """A dataset that is typed for an evaluation wins over an `eval_dataset` in params.yaml."""
    if not request.given.keys() & {"dataset", "dataset.path", "dataset.id", "dataset.task", "dataset.sources"}:
        return request
    if any(key.startswith("eval_dataset") for key in request.given):
        return request
    return replace(
        request, params={key: one for key, one in request.params.items() if not key.startswith("eval_dataset")}
    )


def _download(requests: list[Request], arguments: Namespace) -> None:
    for request in requests if arguments.weights else ():
        with request.running() as (context, _):
            context.pins.will_score = True
            for model in filter(None, [context.models.model, context.models.reference]):
                model.fetch()
    make_each("download", requests, arguments)


def _composed(request: Request) -> str:
    import yaml

    from stages.config.compose import Conf, combine, compose

    conf = Conf.read(None if request.package_defaults else request.home.conf)
    return yaml.safe_dump(asdict(compose(conf, combine(conf, request.params, request.given))), sort_keys=False)
