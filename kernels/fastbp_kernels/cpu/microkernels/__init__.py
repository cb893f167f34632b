"""The compiled loops that a program's steps call: products, formulas, lookups and copies."""
