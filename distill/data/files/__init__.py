"""Lists a source's files, and reads rows from JSON, tables, plain text, Parquet and the hub."""
