"""Fetch or open a dataset's files, check them, and store their rows. The command also fetches the tokenizer."""

from stages.cli.stage import main

if __name__ == "__main__":
    main("download", __doc__)
