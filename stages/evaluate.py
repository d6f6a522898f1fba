"""Score the model, unless that is cached, and print its perplexity and other metrics."""

from stages.cli.evaluate import FLAGS, evaluate
from stages.cli.stage import main

if __name__ == "__main__":
    main("evaluate", __doc__, evaluate, FLAGS)
