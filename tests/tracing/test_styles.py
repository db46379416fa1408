import numpy as np
import pytest
from tracing import programs
from tracing.harness import Compiled
from tracing.styles import STYLES


@pytest.mark.parametrize("name", STYLES)
def test_a_style_gives_pythons_values(name):
    f, u0, tspan, p = STYLES[name]()
    Compiled(f, u0, p, tspan).assert_agrees()


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program_gives_pythons_values(seed):
    f = programs.program(seed)
    u, p, t = programs.points(seed, 30)
    expected = [f(*point) for point in zip(u, p, t, strict=True)]
    got = Compiled(f, u[0], p[0])(u, t[:, None], p)
    np.testing.assert_allclose(got, expected, atol=1e-9, err_msg=programs.source(seed))
