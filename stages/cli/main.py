"""The `lmstages` command. It finds the subcommand, and turns a user's mistake into a message with no traceback."""

import argparse
import difflib
import errno
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from stages.cli import help
from stages.messages import DataWarning, UserError, say, wrapped
from stages.util.libraries import library_version
from stages.util.worker import clean_process


def main(*command: str) -> None:
    """Run the command line.

    `python -m stages.sample` passes "sample" as `command`, which is put before the arguments.
    """
    name, *words = [*command, *sys.argv[1:]] or ["--help"]
    with _errors_as_messages(), clean_process():
        if name in ("-h", "--help", "help"):
            print(help.overview())
        elif name in ("-V", "--version"):
            print(f"lmstages {library_version('lmstages')}")
        elif name in help.COMMANDS:
            _run(name, words)
        else:
            close = difflib.get_close_matches(name, help.COMMANDS, 1)
            advice = f"Did you mean {close[0]}?" if close else "`lmstages --help` lists them."
            raise UserError(f"There is no command named {name!r}. {advice}")


def _run(name: str, words: list[str]) -> None:
    formatter = partial(argparse.RawDescriptionHelpFormatter, width=help.WIDTH)
    parser = argparse.ArgumentParser(
        f"lmstages {name}", description=help.examples_and_keys(name), formatter_class=formatter, allow_abbrev=False
    )
    import_module(f"stages.cli.{help.COMMANDS[name].module}").add_arguments(parser, name)
    takes_keys = parser.get_default("takes_keys")
    arguments, unknown = parser.parse_known_intermixed_args(words) if takes_keys else parser.parse_known_args(words)
    if unknown:
        raise UserError(_about_unknown(unknown[0], words, name, takes_keys))
    arguments.run(arguments)


def _about_unknown(word: str, words: list[str], command: str, takes_keys: bool) -> str:
    from stages.config.schema import KEYS

    flag, _, value = word.partition("=")
    if takes_keys and (key := flag.lstrip("-").replace("-", "_")) in KEYS:
        following = words[words.index(word) + 1 :][:1]
        value = value or next((one for one in following if "=" not in one and not one.startswith("-")), "VALUE")
        return f"{key} is a key, and not a flag. Write {key}={value}."
    return f"lmstages {command} does not take {word}. `lmstages {command} --help` shows what it takes."


@contextmanager
def _errors_as_messages() -> Iterator[None]:
    usual_format = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *place: Any, **options: Any) -> str:
        if category is DataWarning:
            return wrapped(f"Warning: {message}") + "\n"
        return usual_format(message, category, *place, **options)

    warnings.formatwarning = format_warning  # type: ignore[assignment]
    try:
        yield
    except UserError as error:
        sys.exit(wrapped(f"Error: {error}"))
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        may_be_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None)
        advice = "If the disk is full, free some space (`lmstages cache clean` helps). " if may_be_full else ""
        sys.exit(f"Error: {error}\n{advice}Nothing unfinished was stored; run the command again to carry on.")
    except KeyboardInterrupt:
        say("Interrupted. The same command carries on from the finished parts.")
        sys.exit(130)
