# ARC-Challenge, as lm-evaluation-harness builds it.
source: task
task: arc_challenge
split: null
protocol: choices
