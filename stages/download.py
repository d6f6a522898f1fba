"""Fetch or open a dataset's files, check them, and store their rows. The command also fetches the tokenizer."""

from stages.cli.download import FLAGS, download
from stages.cli.stage import main

if __name__ == "__main__":
    main("download", __doc__, download, FLAGS)
