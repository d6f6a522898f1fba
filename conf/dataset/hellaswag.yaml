# HellaSwag, as lm-evaluation-harness builds it.
source: task
task: hellaswag
split: null
protocol: choices
