"""Estimators for raw tables.

`frames` takes X apart into columns, `reader` settles each one's format and reads it, `observations`
merges copies and draws folds, `features` encodes the table, and `recipe` trains the networks.
"""
