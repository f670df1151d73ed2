import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.optimize import rosen, rosen_der
from scipy.sparse.linalg import aslinearoperator

from downslope import diagnostics

FORMS = {
    "dense": lambda matrix: (matrix,),
    "sparse": lambda matrix: (sparse.csr_array(matrix),),
    "operator": lambda matrix: (aslinearoperator(matrix),),
    "hessp": lambda matrix: (lambda x, v: matrix @ v, np.zeros(len(matrix))),
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def with_spectrum(values):
    basis = stats.ortho_group.rvs(len(values), random_state=0)
    matrix = (basis * values) @ basis.T
    return (matrix + matrix.T) / 2


@every_form
@pytest.mark.parametrize(
    "values",
    [
        [0.5, 2],
        np.geomspace(1e-3, 10, 300),
        [*np.linspace(-5, -1, 150), *np.linspace(0.5, 3, 150)],
        np.full(250, 2.0),
    ],
)
def test_eigenvalues_and_condition_number(form, values):
    hessian = form(with_spectrum(values))
    assert_allclose(
        diagnostics.extreme_eigenvalues(*hessian), [min(values), max(values)], rtol=0.01
    )
    expected = np.abs(values).max() / np.abs(values).min()
    assert diagnostics.condition_number(*hessian) == pytest.approx(expected, rel=0.02)


def test_the_condition_number_of_any_matrix(rng):
    for shape in ((7, 3), (3, 7), (5, 5)):
        matrix = rng.standard_normal(shape)
        for given in (matrix.tolist(), sparse.csr_array(matrix)):
            assert diagnostics.condition_number(given) == pytest.approx(np.linalg.cond(matrix))
    assert diagnostics.condition_number(np.zeros((2, 2))) == np.inf


@every_form
@pytest.mark.parametrize("n", [2, 250])
@pytest.mark.parametrize(
    ("first", "rest", "kind"),
    [(1, 2, "minimum"), (-1, -2, "maximum"), (-0.01, 2, "saddle"), (0, 2, "flat"), (0, 0, "flat")],
)
def test_classify_point(form, n, first, rest, kind):
    hessian = form(with_spectrum([first, *np.linspace(rest, 2 * rest, n - 1)]))
    assert diagnostics.classify_point(np.zeros(n), *hessian) == kind
    assert diagnostics.classify_point(np.full(n, 1e-3), *hessian) == "not stationary"


@every_form
def test_the_cost_is_back_where_it_was_at_max_step(form, rng):
    matrix, x = with_spectrum([1, 5, 40]), rng.standard_normal(3)
    g = matrix @ x
    gg, gHg, longest = diagnostics.curvature(g, *form(matrix))
    assert_allclose([gg, gHg], [g @ g, g @ matrix @ g])
    assert (x - longest * g) @ matrix @ (x - longest * g) == pytest.approx(x @ g)
    assert diagnostics.curvature(g, *form(-matrix)).max_step == np.inf


def test_gradient_noise_predicts_the_error_of_batches(rng):
    each = rng.standard_normal((500, 3)) * [1, 2, 3] + 1

    def batch_fn(indices):
        mean = each[indices].mean(axis=0)
        return 0.0, {"a": mean[:1], "b": mean[1:]}

    noise = diagnostics.gradient_noise(batch_fn, 500, [16])
    assert noise.sigma == pytest.approx(np.sqrt(each.var(axis=0).sum()))
    assert noise.gradient_norm == pytest.approx(np.linalg.norm(each.mean(axis=0)))
    errors = each[rng.integers(500, size=(4000, 16))].mean(axis=1) - each.mean(axis=0)
    assert noise.standard_error[16] == pytest.approx(np.sqrt(3 * np.mean(errors**2)), rel=0.03)


@pytest.mark.parametrize("n", [5, 400])
def test_check_gradient(n, rng):
    x = rng.standard_normal(n)
    assert diagnostics.check_gradient(rosen, rosen_der, x) < 1e-7
    assert diagnostics.check_gradient(rosen, lambda v: rosen_der(v) / 2, x) == pytest.approx(0.5)


def test_bad_input():
    for hessian, error, message in [
        ([[1, 2], [0, 1]], ValueError, "not symmetric"),
        (np.ones((2, 3)), ValueError, "shape"),
        ([[np.nan]], ValueError, "NaN"),
        (lambda x, v: v, TypeError, "pass x="),
    ]:
        with pytest.raises(error, match=message):
            diagnostics.extreme_eigenvalues(hessian)
    with pytest.raises(ValueError, match="gradient has shape"):
        diagnostics.curvature([1, 2, 3], np.eye(2))
