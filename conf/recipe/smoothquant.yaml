# SmoothQuant: whole rows, so samples differ in length.
tokenizer_json: true
dataset: pile_val
eval_dataset: wikitext2
nsamples: 512
seed: 42
sample_seqlen: 512
calibration:
  other: {sampler: shuffled_rows}
