"""The first stage of `dvc repro`: compose conf/ and params.yaml into one settings file for each later stage."""

import argparse

from stages.cli.dvc import configure
from stages.cli.errors import run_command

if __name__ == "__main__":
    argparse.ArgumentParser("python -m stages.configure", description=__doc__).parse_args()
    run_command(configure)
