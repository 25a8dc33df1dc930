"""The parameter sets that a default run keeps."""

import itertools

import pytest

from covering import cover

VALUES = {"device": ["cpu", "cuda"], "case": "abcdefg", "dtype": ["float16", "bfloat16"], "tp": [1, 2, 3, 4]}
ROWS = [dict(zip(VALUES, row, strict=True)) for row in itertools.product(*VALUES.values())]


@pytest.mark.parametrize(("combinations", "most"), [([], 14), (["case dtype"], 28), (["case tp", "dtype tp"], 56)])
def test_few_sets_hold_each_value_and_combination_on_each_device(combinations, most):
    kept = [ROWS[place] for place in cover(ROWS, combinations)]
    assert len(kept) <= most
    for names in (["device", *group.split()] for group in [*VALUES, *combinations]):
        ours, whole = ({tuple(row[name] for name in names) for row in rows} for rows in (kept, ROWS))
        assert ours == whole, names
