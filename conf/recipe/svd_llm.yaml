# SVD-LLM draws places in the text, not among its tokens.
slow_tokenizer: true
tokenizer_json: true
fast_tokenizer_for: [opt, mistral]
dataset: wikitext2
eval_dataset: wikitext2
nsamples: 256
seed: 3
calibration:
  other: {sampler: characters}
evaluation:
  ptb: {eval_split: test}
  c4: {eval_draws: null, eval_rows: 2000}
