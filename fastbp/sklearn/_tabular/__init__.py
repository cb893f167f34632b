"""Estimators for raw tables.

`frames` takes X apart into columns, and `reader` settles each one's format and reads it. Then
`training_rows` merges copies and draws folds, `features` encodes the table, and `recipe` trains the
networks. `pickles` and `export` write a fitted estimator out.
"""
