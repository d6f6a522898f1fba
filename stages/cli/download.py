"""What the download command fetches besides the dataset."""

from argparse import Namespace

from stages.cli.sweep import make_each
from stages.request.request import Request

FLAGS = {"--weights": {"action": "store_true", "help": "also fetch the model and the reference, to evaluate offline"}}


def download(requests: list[Request], arguments: Namespace) -> None:
    if arguments.weights:
        for build in (request.build() for request in requests):
            build.pins.will_score = True
            for model in filter(None, [build.resolver.models.model, build.resolver.models.reference]):
                model.fetch()
    make_each("download", requests, arguments)
