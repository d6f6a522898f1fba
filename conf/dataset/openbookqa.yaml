# OpenBookQA, as lm-evaluation-harness builds it.
source: task
task: openbookqa
split: null
protocol: choices
