"""The last guard before ids are stored in a narrower type."""

import numpy as np
import pytest

from shardsmith.core.batch import cast_exactly


@pytest.mark.parametrize(
    ("values", "source", "target"),
    [
        ([0, 65_535], "int32", "uint16"),
        ([], "int32", "uint16"),
        ([2**31 - 1], "int64", "<i4"),
        ([7], "uint16", "int32"),
    ],
)
def test_values_that_fit_are_kept(values, source, target):
    cast = cast_exactly(np.array(values, source), target)
    assert (cast.tolist(), cast.dtype) == (values, np.dtype(target))


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [(65_536, "int32", "uint16"), (-1, "int32", "uint32"), (2**31, "int64", "<i4"), (2**31, "uint32", "int32")],
)
def test_a_value_that_would_wrap_is_refused(value, source, target):
    with pytest.raises(ValueError, match="do not fit"):
        cast_exactly(np.array([1, value], source), target)
