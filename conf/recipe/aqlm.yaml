# AQLM: main.py, with the calibration set of its README.
slow_tokenizer: true
dataset: pajama
eval_dataset: wikitext2
nsamples: 1024
sample_seqlen: 4096
protocol.seqlen: 4096
