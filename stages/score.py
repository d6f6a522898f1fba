"""Run the model on the protocol's windows, and keep each token's loss."""

from stages.cli.stage import main

if __name__ == "__main__":
    main("score", __doc__)
