# llm-awq. nsamples counts rows, which are joined and cut into fewer samples.
slow_tokenizer: true
dataset: pile_val
eval_dataset: wikitext2
seed: 42
sample_seqlen: 512
calibration:
  other: {sampler: packed_rows, detokenizer: strip}
