"""Long cells."""

import numpy as np
import pytest
from running import traced


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_function_used_many_times_is_defined_once(dtype):
    def iterate(x):
        for _ in range(40):
            x = x.apply("sin")
        return x

    compiled = traced(iterate, np.linspace(-1e4, 1e4, 99, dtype=dtype))
    assert not compiled.run()
    assert compiled.program.kernels[0].source().count("@sin.") > 40
    np.testing.assert_allclose(compiled.results[0], compiled.expected[0], rtol=40 * np.finfo(dtype).eps)
