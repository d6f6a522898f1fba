# The project's own defaults. Add any key below, such as `nsamples: 256`; `lmstages evaluate --help-all` lists them.
# params.yaml and the command line override these.
defaults:
  - dataset: pydocs
  - dataset@eval_dataset: ${dataset}
  - protocol: gptq
  - _self_
