# BoolQ, as lm-evaluation-harness builds it.
source: task
task: boolq
split: null
protocol: choices
