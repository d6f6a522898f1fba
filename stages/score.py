"""`python -m stages.score` is `lmstages score`."""

from stages.cli.main import main

if __name__ == "__main__":
    main("score")
