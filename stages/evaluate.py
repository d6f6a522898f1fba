"""`python -m stages.evaluate` is `lmstages evaluate`."""

from stages.cli.main import main

if __name__ == "__main__":
    main("evaluate")
