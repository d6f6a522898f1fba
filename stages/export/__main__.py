"""`python -m stages.export` is `lmstages export`."""

from stages.cli.main import main

if __name__ == "__main__":
    main("export")
