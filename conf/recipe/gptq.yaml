# GPTQ: opt.py and llama.py, with the calibration set of its README.
slow_tokenizer: true
dataset: c4
eval_dataset: wikitext2
