# llm-compressor's W4A16 example: whole conversations, so samples differ in length. The evaluation is GPTQ's.
tokenizer_json: true
dataset: ultrachat
eval_dataset: wikitext2
nsamples: 512
seed: 42
calibration:
  other: {sampler: first_rows}
