"""`python -m stages.replies` is `lmstages replies`."""

from stages.cli.main import main

if __name__ == "__main__":
    main("replies")
