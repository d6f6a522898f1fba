# lm-evaluation-harness: each choice is scored after its context, and the likeliest is the model's answer.
windows: choices
documents: rows
accuracy: accuracy
