import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from sparsemme.errors import NotPositiveDefiniteError, TooLargeError
from sparsemme.linalg import factor, machine, minimum_degree
from sparsemme.linalg.dense import inverses, triangle
from sparsemme.linalg.graph import eliminate, graph_of
from sparsemme.linalg.symbolic import analyse, forecast


def matrix(size, density, seed=0):
    root = scipy.sparse.random_array((size, size), density=density, random_state=seed)
    return (root @ root.T + scipy.sparse.eye_array(size)).tocsr()


@pytest.mark.parametrize("sharing", [1e7, 1e3])
@pytest.mark.parametrize(("size", "density"), [(1, 1), (30, 0.05), (300, 0.01), (1200, 0.0025)])
def test_factor_solves_and_inverse_match_dense(size, density, sharing, monkeypatch):
    monkeypatch.setattr(factor, "WORTH_SHARING", sharing)
    monkeypatch.setattr(machine, "WORTH_A_THREAD", sharing / 100)
    monkeypatch.setattr(factor, "CACHED", sharing / 100)
    monkeypatch.setattr(factor, "STRIP", 37)
    sparse = matrix(size, density)
    cholesky, dense = factor.SparseCholesky(sparse), sparse.toarray()
    assert np.log(cholesky.factorise()).sum() == pytest.approx(np.linalg.slogdet(dense)[1])
    for count in (1, 6):
        sides = np.random.default_rng(1).normal(size=(count, size))
        assert_allclose(cholesky.factor.solve(sides), np.linalg.solve(dense, sides.T).T, atol=1e-12)
    cholesky.factor.invert()
    start, rows, places = cholesky.factor.pattern()
    order = cholesky.factor.analysis.equation
    wanted = np.linalg.inv(dense)[order[rows], order.repeat(np.diff(start))]
    assert_allclose(cholesky.factor.values[places], wanted, atol=1e-12)


@pytest.mark.parametrize("density", [0.01, 0.03, 0.2])
def test_quadratic_forms_are_exact_or_unread(density):
    sparse, rng = matrix(120, density), np.random.default_rng(0)
    cholesky = factor.SparseCholesky(sparse)
    cholesky.factorise()
    stored = cholesky.lower().astype(bool).toarray()[:, cholesky.factor.column]
    cholesky.factor.invert()
    chosen = np.vstack([stored.T, stored.T & (rng.random(stored.shape) < 0.7)])
    chosen = np.vstack([chosen, chosen | (rng.random(chosen.shape) < 0.01)])
    sides = chosen * rng.normal(size=chosen.shape)
    found = cholesky.factor.quadratics(scipy.sparse.csr_array(sides))
    wanted = np.einsum("ij,jk,ik->i", sides, np.linalg.inv(sparse.toarray()), sides)
    read = ~np.isnan(found)
    assert read[:240].all()
    assert_allclose(found[read], wanted[read], atol=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_column_counts_match_naive_elimination(seed):
    rng = np.random.default_rng(seed)
    heads, tails, widths = rng.integers(0, 40, 60), rng.integers(0, 40, 60), rng.integers(1, 4, 40)
    tree = eliminate(graph_of(widths, heads, tails), rng.permutation(40))
    linked = np.zeros((40, 40), bool)
    linked[heads, tails] = linked[tails, heads] = True
    linked = linked[np.ix_(tree.order, tree.order)]
    for k in range(40):
        later = k + 1 + np.flatnonzero(linked[k, k + 1 :])
        assert tree.below[k] == widths[tree.order[later]].sum()
        assert tree.parent[k] == (later[0] if len(later) else -1)
        linked[np.ix_(later, later)] = True


@pytest.mark.parametrize("seed", range(3))
def test_minimum_degree_matches_naive_elimination(seed):
    rng, gone, size = np.random.default_rng(seed), 100, 250
    heads, tails = rng.integers(0, size, 350), rng.integers(gone, size, 350)
    graph = graph_of(np.ones(size, int), heads, tails)
    order = minimum_degree.minimum_degree(graph, np.arange(gone), np.arange(gone, size))
    assert sorted(order) == list(range(gone, size))
    linked = np.eye(size, dtype=bool)
    linked[heads, tails] = linked[tails, heads] = True
    for step, node in enumerate([*range(gone), *order]):
        degree = linked.sum(axis=1)[linked.diagonal()]
        if step >= gone and degree.min() <= minimum_degree.DENSE * len(degree):
            assert linked[node].sum() == degree.min()
        linked[np.ix_(linked[node], linked[node])] = True
        linked[node] = linked[:, node] = False


def test_an_indefinite_matrix_names_its_equation():
    with pytest.raises(NotPositiveDefiniteError, match="equation 2"):
        factor.SparseCholesky(scipy.sparse.diags_array([1.0, 2.0, -1.0, 3.0])).factorise()


def test_a_factor_past_32_bits_is_forecast_and_refused():
    rng, levels = np.random.default_rng(0), 90_000
    heads, tails = rng.integers(0, levels, (2, 10 * levels))
    graph = graph_of(np.ones(2 * levels, int), heads, tails + levels)
    tree = eliminate(graph, np.arange(2 * levels))
    assert tree.entries > 2**31
    assert forecast(tree) > 8 * 2**31
    with machine.limits(memory=8e9), pytest.raises(TooLargeError, match=r"would need [\d.]+ GB"):
        analyse(graph, tree)


@pytest.mark.parametrize("size", [2, 3, 7])
def test_many_small_inverses(size):
    stack = np.random.default_rng(0).normal(size=(2, 15_000, size, size))
    stack[0, :, 0, 0] = 0.0
    np.testing.assert_allclose(inverses(stack), np.linalg.inv(stack), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("apart", [1.0, 0.02, 1e-3, 1e-7])
def test_the_triangle_of_a_tall_matrix_is_that_of_its_qr(apart):
    """Whether or not two columns nearly coincide, and in any units."""
    tall = np.random.default_rng(0).normal(size=(20_000, 5))
    tall[:, 3] = tall[:, 1] + apart * tall[:, 3]
    units = np.array([1e-8, 1.0, 1e8, 1e3, 1.0])
    ours, wanted = abs(triangle(tall * units)) / units, abs(np.linalg.qr(tall, mode="r"))
    assert_allclose(ours.diagonal(), wanted.diagonal(), rtol=1e-8)
    assert_allclose(ours, wanted, atol=1e-6)
