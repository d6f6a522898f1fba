"""`python -m stages.report` is `lmstages report`."""

from stages.cli.main import main

if __name__ == "__main__":
    main("report")
