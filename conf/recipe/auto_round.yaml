# auto-round. It has no perplexity loop, so the evaluation is GPTQ's.
tokenizer_json: true
dataset: pile_10k
eval_dataset: wikitext2
seed: 42
calibration:
  other: {sampler: document_heads}
