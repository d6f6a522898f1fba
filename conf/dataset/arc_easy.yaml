# ARC-Easy, as lm-evaluation-harness builds it.
source: task
task: arc_easy
split: null
protocol: choices
