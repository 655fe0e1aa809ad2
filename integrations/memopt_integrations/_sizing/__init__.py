"""The machinery of `memopt estimate`: traced peaks, others' methods, and what to recommend."""
