"""Lists a source's files, and reads rows from JSON, tables, plain text, Parquet and the hub.

JSON and CSV have our own readers, since a bad row must cost only itself. `datasets`, ijson and json-stream refuse the
whole file, and xopen drops the rows before a cut.
"""
