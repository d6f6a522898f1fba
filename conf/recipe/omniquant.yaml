# OmniQuant: GPTQ's loaders, with another seed.
slow_tokenizer: true
dataset: wikitext2
eval_dataset: wikitext2
seed: 2
calibration:
  pile_val: {sampler: stream, train_rows: 1000}
