# optimum's GPTQ quantizer, which transformers' GPTQConfig calls. It has no evaluation, so that is GPTQ's.
tokenizer_json: true
dataset: c4
eval_dataset: wikitext2
sample_seqlen: 4028
calibration:
  wikitext2: {documents: file, train_rows: 1000}
