# SpinQuant calibrates with the slow tokenizer, and evaluates with the fast one and no BOS.
tokenizer_json: true
dataset: wikitext2
eval_dataset: wikitext2
protocol.bos: none
calibration:
  other: {slow_tokenizer: true}
