# Each conversation alone, from its start and cut at seqlen. Only the assistant's turns are scored.
windows: replies
documents: rows
