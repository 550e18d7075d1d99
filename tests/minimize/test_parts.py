"""The solver's linear algebra and line search, against textbook formulas.

A slip in one of these seldom changes the minimum that is found, only the work that it takes.
"""

import types

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

from symoptax._minimize.active_set import feasible_step
from symoptax._minimize.conjugate_gradients import conjugate_gradients
from symoptax._minimize.dense_mass import fit_dense
from symoptax._minimize.inputs import Template
from symoptax._minimize.line_search import line_search, loss_change
from symoptax._minimize.low_rank_mass import fit_low_rank
from symoptax._minimize.objective import Objective
from symoptax._minimize.region import Face, Point
from symoptax._minimize.secants import Secants

N, EPS = 30, np.finfo(float).eps
EYE, EVERY = np.eye(N), np.ones(N, bool)
RNG = np.random.default_rng(0)
AXES, VECTOR = np.linalg.qr(RNG.normal(size=(N, N)))[0], RNG.normal(size=N)
UNITS, FREE = np.geomspace(0.1, 10, N), np.arange(N) % 3 > 0


def with_eigenvalues(values):
    return (AXES * values) @ AXES.T


HESSIAN = UNITS * with_eigenvalues(np.geomspace(1, 50, N)) * UNITS[:, None]


def test_secants_are_bfgs_updates_by_the_last_few_pairs():
    secants, moves = Secants.empty(VECTOR, 3), np.random.default_rng(1).normal(size=(8, N))
    for count, move in enumerate(moves, 1):
        secants, inverse = secants.add(move, HESSIAN @ move), np.diag(UNITS)
        for s in moves[:count][-3:]:
            y = HESSIAN @ s
            projection = EYE - np.outer(s, y) / (s @ y)
            inverse = projection @ inverse @ projection.T + np.outer(s, s) / (s @ y)
        assert_allclose(secants.solve(lambda v: UNITS * v, VECTOR), inverse @ VECTOR)
    assert_allclose(secants.forget().solve(lambda v: UNITS * v, VECTOR), UNITS * VECTOR)


@pytest.mark.parametrize("least", [1, -1])
def test_conjugate_gradients_take_a_step_for_each_distinct_eigenvalue(least):
    matrix = UNITS * with_eigenvalues(np.repeat([least, 4, 9], N // 3)) * UNITS[:, None]
    last = conjugate_gradients(
        matrix.dot,
        lambda v: v / UNITS**2,
        UNITS * VECTOR,
        lambda last: (last.error > 1e-16) & ~last.indefinite,
    )
    assert last.indefinite == (least < 0)
    if least > 0:
        assert last.steps == 3
        assert_allclose(matrix @ last.solution, UNITS * VECTOR)


@pytest.mark.parametrize("count", [1, 10])
def test_hessian_products_of_a_large_loss_come_whole_from_uneven_blocks(count):
    def loss(w, ones):
        return ((ones * (w @ VECTOR)) ** 2).mean() / 2

    x, rows = np.zeros(N, np.float32), 2**19  # Four products fit in a block.
    objective = Objective(Template.of(x), np.ones(rows, np.float32), (), loss, rows, 1e-7)
    found = objective.hessian_times(x, np.float32(EYE[:count]), rows=rows)
    assert_allclose(found, np.outer(VECTOR[:count], VECTOR), rtol=1e-2)


def test_a_constant_column_has_no_offset():
    x, table = np.zeros(3, np.float32), np.float32([[7, 0, 100], [7, 0, 102]])
    objective = Objective(Template.of(x), table, (), None, 2, 1e-7)
    assert objective.largest_offset(x, np.arange(2)) == 50


def dense(hessian, interior=EVERY):
    return fit_dense(lambda rows: rows @ hessian, np.full(N, 7.0), interior, EPS)


def sketched(hessian, rank=8, thorough=False):
    options = {"rank": rank, "thorough": np.bool_(thorough)}
    return fit_low_rank(lambda rows: rows @ hessian, np.full(N, 7.0), EVERY, EPS, **options)


def matrix_of(mass):
    return np.array([mass.times(row) for row in EYE])


@pytest.mark.parametrize("fit", [dense, sketched])
def test_a_mass_has_one_matrix_and_solves_on_the_free_coordinates(fit):
    mass = fit(HESSIAN)
    matrix, expected = matrix_of(mass), np.zeros(N)
    assert_allclose(matrix @ mass.solve(VECTOR), VECTOR)
    assert_allclose(mass.squared_norm(AXES), np.diag(AXES @ matrix @ AXES.T))
    expected[FREE] = np.linalg.solve(matrix[np.ix_(FREE, FREE)], VECTOR[FREE])
    assert_allclose(mass.restrict(VECTOR, FREE, 1.0, EPS).solve(VECTOR), expected)


@pytest.mark.parametrize("fit", [dense, sketched])
def test_a_coordinate_with_no_curvature_takes_the_guess(fit):
    with np.errstate(all="ignore"):
        mass = fit(HESSIAN * FREE * FREE[:, None])
    assert mass.guessed.tolist() == (~FREE).tolist()
    assert_allclose(mass.diagonal[~FREE], 7)
    assert_allclose(mass.solve(VECTOR)[~FREE], VECTOR[~FREE] / 7)


def test_a_dense_mass_is_the_hessian():
    mass = dense(HESSIAN)
    assert_allclose(matrix_of(mass), HESSIAN, atol=1e-9)
    assert_allclose(mass.diagonal, np.diag(HESSIAN))
    assert_allclose(mass.decrement(VECTOR), VECTOR @ np.linalg.solve(HESSIAN, VECTOR) / 2)
    assert not mass.saddle
    assert not mass.collinear(EPS)


@pytest.mark.parametrize("interior", [EVERY, FREE], ids=["saddle", "held by a bound"])
def test_a_dense_mass_makes_a_negative_curvature_positive_and_damps_a_saddle(interior):
    block = np.array([[1, 0.9, 0.9], [0.9, 1, -0.9], [0.9, -0.9, 1]])  # -0.8, 1.9 and 1.9.
    mass, saddle = dense(scipy.linalg.block_diag(block, np.eye(N - 3)), interior), interior.all()
    assert mass.saddle == saddle
    expected = np.array([0.8, 1.9, 1.9]) + 0.3 * 0.8 * saddle
    assert_allclose(np.linalg.eigvalsh(matrix_of(mass)[:3, :3]), expected)


def test_a_sketch_of_a_low_rank_is_exact_but_for_its_least_curvature():
    hessian = with_eigenvalues(np.r_[90, 40, 20, 10, 5, np.zeros(N - 5)])
    with np.errstate(all="ignore"):
        assert_allclose(matrix_of(sketched(hessian)), hessian + 5 * EYE, atol=1e-9)


@pytest.mark.parametrize(("spread", "thorough"), [(1e12, False), (1e3, True)])
def test_a_sketch_evens_out_the_scales(spread, thorough):
    curvatures = np.geomspace(1, spread, N)
    mass = sketched(np.diag(curvatures), thorough=thorough)
    assert_allclose(mass.diagonal, curvatures)
    assert np.linalg.cond(np.diag(mass.scales**2 * curvatures)) < 64


def test_one_rescaling_balances_a_diagonal():
    probes, hessian = [], np.diag(np.geomspace(1, 1e12, N))

    def product(rows):
        probes.append(rows)
        return rows @ hessian

    fit_low_rank(product, np.ones(N), EVERY, EPS, rank=8, thorough=np.True_)
    assert len(probes) == 2


def test_it_leaves_mild_differences_of_scale_alone_at_first():
    assert np.ptp(sketched(np.diag(np.geomspace(1, 1e3, N))).scales) == 0


def test_a_step_out_of_a_box_ends_exactly_on_its_walls_and_is_stationary_within():
    mass, face = dense(HESSIAN), Face(EVERY, -np.ones(N), np.ones(N))
    for grad in 300 * np.random.default_rng(0).normal(size=(40, N)):
        point = Point(np.zeros(N), 0.0, grad, grad)
        with np.errstate(all="ignore"):
            step = feasible_step(-mass.solve(grad), point, face, mass, 1.0, 1.0, EPS)
        within = np.abs(step) < 1
        assert np.abs(step).max() == 1
        assert_allclose((grad + HESSIAN @ step)[within], 0, atol=1e-7)


def test_a_step_that_stays_in_the_box_is_kept():
    point, step = Point(np.zeros(N), 0.0, -UNITS, -UNITS), np.full(N, 0.5)
    face = Face(EVERY, np.zeros(N), np.ones(N))
    assert feasible_step(step, point, face, dense(HESSIAN), 1.0, 1.0, EPS) is step


def test_a_sketchs_decrement_lets_one_outlier_count_for_all():
    mass = sketched(np.diag(UNITS))
    assert_allclose(mass.decrement(np.sqrt(UNITS)), N / 2)
    assert_allclose(mass.decrement(np.sqrt(UNITS) * np.r_[100, FREE[1:]]), 21 * 100**2 / 2 / 8)


def point_of(function, slope):
    return lambda x: Point(x, function(x[0]), slope(x), slope(x))


LINES = {
    "parabola": point_of(lambda x: (x - 1) ** 2, lambda x: 2 * (x - 1)),
    "quartic": point_of(lambda x: (x - 1) ** 4, lambda x: 4 * (x - 1) ** 3),
    "wall": point_of(lambda x: np.exp(x - 1) - x, lambda x: np.exp(x - 1) - 1),
    "robust": point_of(lambda x: np.hypot(1, x - 1), lambda x: (x - 1) / np.hypot(1, x - 1)),
}


def search(at, length):
    with np.errstate(all="ignore"):
        start, step = at(np.zeros(1)), np.array([float(length)])
        return line_search(types.SimpleNamespace(at=at), start, step, None, np.float64(1e-14))


@pytest.mark.parametrize("at", LINES.values(), ids=LINES)
def test_the_line_search_meets_wolfes_conditions_from_any_length(at):
    start = at(np.zeros(1))
    for length in np.geomspace(1e-12, 1e30, 43):
        found = search(at, length)
        assert found.best.loss <= start.loss + 1e-4 * start.grad @ found.best.x
        assert found.best.grad >= 0.7 * start.grad
        assert found.trials <= 20


@pytest.mark.parametrize(
    ("length", "end", "trials"),
    [(0.4, 0.4, 1), (1.9, 1.9, 1), (0.25, 1, 2), (0.02, 1, 2), (2.5, 1, 2), (8, 1, 2), (500, 1, 3)],
)
def test_on_a_parabola_it_keeps_a_fair_step_and_corrects_any_other_exactly(length, end, trials):
    found = search(LINES["parabola"], length)
    assert (found.best.x[0], found.trials) == (pytest.approx(end), trials)


def test_a_change_below_rounding_is_found_from_the_slopes():
    old, new = (LINES["parabola"](np.array([x])) for x in (0.0, 0.5))
    assert loss_change(old, new._replace(loss=old.loss + 0.5), 1.0) == -0.75
    assert loss_change(old, new._replace(loss=old.loss - 2), 1.0) == -2
