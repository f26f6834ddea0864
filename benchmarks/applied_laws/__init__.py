"""Holds 64 textbook laws whose constants are not round, written for this benchmark by a model.

Chemistry, biology, engineering and dynamics have 16 each, which a seeded shuffle dealt evenly
into `tuning` and `held_out`. Whoever tunes the search should not read or run on `held_out`.
"""
