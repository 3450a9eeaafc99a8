"""Steps that were taken elsewhere, or earlier: logs, Minari datasets, and recordings of a policy.

`csv_files` and `datasets` give a `Table` of named columns, and `transitions` matches one to an environment.
"""
