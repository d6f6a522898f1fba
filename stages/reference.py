"""`python -m stages.reference` is `lmstages reference`."""

from stages.cli.main import main

if __name__ == "__main__":
    main("reference")
