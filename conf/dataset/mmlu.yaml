# MMLU, as lm-evaluation-harness builds it.
source: task
task: mmlu
split: null
protocol: choices
