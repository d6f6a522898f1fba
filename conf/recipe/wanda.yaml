# Wanda: SparseGPT's loaders, at the model's whole context.
slow_tokenizer: true
whole_context: true
dataset: c4
eval_dataset: wikitext2
calibration:
  wikitext2: {separator: " "}
  c4: {sampler: long_documents}
  c4_new: {sampler: long_documents}
evaluation:
  c4: {name: c4_new}
