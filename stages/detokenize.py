"""Make documents of the rows: joined or apart, detokenized if the settings say so, chat rendered by its template."""

from stages.cli.stage import main

if __name__ == "__main__":
    main("detokenize", __doc__)
