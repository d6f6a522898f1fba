# EfficientQAT's block-wise training, which keeps the last tenth of the data for validation samples.
# Its script also passes legacy=False, whatever the tokenizer's own files say.
slow_tokenizer: true
no_legacy: true
dataset: pajama
eval_dataset: wikitext2
nsamples: 4096
seed: 2
calibration:
  pajama: {sampler: split_shuffled_documents, validation_samples: 64}
  c4: {sampler: split_documents, validation_samples: 64}
  c4_new: {sampler: split_documents, validation_samples: 64}
  other: {sampler: split_stream, validation_samples: 64}
