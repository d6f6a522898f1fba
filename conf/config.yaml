# The defaults. Override them in params.yaml or on the command line; `lmstages evaluate --help-all` explains each.
defaults:
  - dataset: pydocs
  - dataset@eval_dataset: ${dataset}
  - protocol: gptq
  - _self_

recipe: null
model: openai-community/gpt2
revision: null
trust_remote_code: false
tokenizer: null
slow_tokenizer: null
tokenizer_json: false
no_legacy: false
specials_as_text: null
chat_template_kwargs: null
replies: given
reply_tokens: 512
as_originals: false
bos: null
seqlen: null
whole_context: false
stride: null

# Calibration and training
nsamples: 128
sample_seqlen: 2048
seed: 0
chunker: pack
eos_between: false
pad_id: null
pad_to: null

# Evaluation
limit: null
budget: null
reference: null
reference_revision: null
dtype: auto
reference_dtype: null
logits: float32
engine: null
kv_cache: f16

# Labels of a result. They are in no cache key.
name: null
tags: null
size_bytes: null

# How to run. None of these changes a result.
role: null
device: null
batch_size: null
max_memory: null
workers: null
executor: local
pull: false
