"""The values of `dataset.sampler`, by what each needs of the corpus."""

from stages.windows.rows import ROW_SAMPLERS

JOINED_SAMPLERS = ("stream", "split_stream", "characters")  # draw from the rows joined into one text
DOCUMENT_SAMPLERS = ("documents", "long_documents", "distinct_documents", "split_documents", "split_shuffled_documents")
SAMPLERS = (*JOINED_SAMPLERS, "chunks", *DOCUMENT_SAMPLERS, *ROW_SAMPLERS)

SPLIT_SAMPLERS = tuple(name for name in SAMPLERS if name.startswith("split_"))  # can draw validation samples too
UNEQUAL_SAMPLERS = ("shuffled_rows", "first_rows")  # leave a short row short
