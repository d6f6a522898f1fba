# The study. After an edit, `dvc repro` runs only the cells that are new or changed.
original: distilbert/distilgpt2  # a hub id, or a folder
calibration: [prose, code]  # each is a file in data/
bits: [3, 4]
seeds: [0, 1]
nsamples: 16
seqlen: 256
budget: 4096  # tokens to evaluate on
