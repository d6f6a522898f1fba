"""Run the reference model once, and keep what candidates are compared with."""

from stages.cli.stage import main

if __name__ == "__main__":
    main("reference", __doc__)
