# QuaRot: GPTQ's loaders, with only the revised PTB and C4.
slow_tokenizer: true
dataset: wikitext2
eval_dataset: wikitext2
calibration:
  ptb: {name: ptb_new}
evaluation:
  ptb: {name: ptb_new}
  c4: {name: c4_new}
