# SparseGPT. Unlike GPTQ, it joins WikiText's train rows by a space, and knows only the revised PTB and C4.
slow_tokenizer: true
dataset: c4
eval_dataset: wikitext2
calibration:
  wikitext2: {separator: " "}
  ptb: {name: ptb_new}
  c4: {sampler: long_documents}
  c4_new: {sampler: long_documents}
evaluation:
  ptb: {name: ptb_new}
  c4: {name: c4_new}
