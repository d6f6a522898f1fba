# PG-19's test books, for evaluation only. No window crosses from one book into the next.
source: pg19
split: null
documents: rows
