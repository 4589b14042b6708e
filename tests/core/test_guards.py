import math

import ml_dtypes
import numpy as np
import pytest

import hal
from hal.plugin import Guard


@pytest.mark.parametrize("size", [1, 37, 5000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_one_offender_is_found_anywhere(dtype, size):
    for limit, offender in ((math.inf, np.nan), (100, np.inf), (100, -101)):
        guard = Guard("x", -limit, limit, "it holds {value}")
        guard.check(np.full(size, min(limit, 100), dtype))
        for place in (0, size // 2, -1):
            array = np.ones(size, dtype)
            array[place] = offender
            with pytest.raises(hal.InputError, match=f"it holds {offender}"):
                guard.check(array[::-1])
