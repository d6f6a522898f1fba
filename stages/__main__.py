"""`python -m stages` is `lmstages`."""

from stages.cli.main import main

if __name__ == "__main__":
    main()
