# Proof-pile's test documents, for evaluation only. No window crosses from one into the next.
source: proof_pile
split: null
documents: rows
