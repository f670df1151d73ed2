"""The lasso and its relatives, with scikit-learn's names."""

from typing import Any, Self

import numpy as np
from sklearn import linear_model

from downslope._engine.checks import Array
from downslope._engine.ranks import Ranks
from downslope.linear._estimators.inputs import Inputs
from downslope.linear._estimators.namesake import Namesake, Recipe, penalized
from downslope.linear._estimators.path_functions import enet_path, lasso_path
from downslope.linear._estimators.shards import read_shard
from downslope.linear._problem import losses
from downslope.linear._problem.block_penalties import MultiTask
from downslope.linear._problem.gram import centred_targets
from downslope.linear._problem.losses import Loss
from downslope.linear._problem.penalty import Penalty
from downslope.linear._solvers.driver import Run


class _Net(Namesake):
    alpha: float
    l1_ratio: float
    _takes_several_targets = True
    path = staticmethod(enet_path)

    def _recipe(self) -> Recipe:
        return Recipe(losses.SQUARED, self.alpha, self.l1_ratio)

    def _fit_on_ranks(self, ranks: Ranks, X: Any, y: Any, sample_weight: Any, offset: Any) -> Self:
        draft = self._draft()

        def read() -> Inputs:
            draft._check_arguments()
            return draft._read(X, y, sample_weight, offset, ensure_min_samples=0)

        inputs = read_shard(ranks, draft, read)
        with ranks.together():
            draft._encode(inputs, losses.SQUARED)
        problem = penalized(draft._problem(inputs, losses.SQUARED, ranks.total), draft._recipe())
        draft._store_run(draft._solve(problem))
        self._adopt(draft)
        return self


class ElasticNet(_Net, linear_model.ElasticNet):  # type: ignore[misc]
    """Minimizes ½·mean(r²) + alpha·(l1_ratio·‖w‖₁ + ½(1 - l1_ratio)·‖w‖²) (Zou and Hastie, 2005).

    The arguments and attributes are those of `sklearn.linear_model.ElasticNet`. `tol` bounds the
    duality gap as a share of the objective. `precompute`, `selection` and `copy_X` change nothing.

    Examples:
        >>> ds.linear.ElasticNet(alpha=0.1).fit([[0], [1], [2]], [0, 1, 2]).coef_.round(3)
        array([0.86])
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """As `Ridge.fit`. The input is always checked, whatever `check_input` says."""
        return super().fit(X, y, sample_weight)

    def _store_run(self, run: Run) -> None:
        super()._store_run(run)
        outputs = run.problem.outputs
        # The targets share their iterations, and the gap of their sum bounds that of each.
        self.dual_gap_ = run.gap if outputs == 1 else np.full(outputs, run.gap)
        self.n_iter_ = run.iterations if outputs == 1 else [run.iterations] * outputs


class Lasso(ElasticNet, linear_model.Lasso):  # type: ignore[misc]
    """Minimizes ½·mean(r²) + alpha·‖w‖₁ (Tibshirani, 1996).

    The arguments and attributes are those of `sklearn.linear_model.Lasso`. See `ElasticNet`.

    Examples:
        >>> ds.linear.Lasso(alpha=0.1).fit([[0, 1], [1, 1], [2, 1]], [0, 1, 2]).coef_.round(3)
        array([0.85, 0.  ])
    """

    path = staticmethod(lasso_path)


class MultiTaskElasticNet(_Net, linear_model.MultiTaskElasticNet):  # type: ignore[misc]
    """`ElasticNet` for several targets, whose ‖w‖₁ is the sum of each feature's norm over them.

    So all targets keep the same features (Obozinski, Taskar and Jordan, 2006). The arguments and
    attributes are those of `sklearn.linear_model.MultiTaskElasticNet`.

    Examples:
        >>> X, Y = [[0, 1], [1, 1], [2, 1]], [[0, 0], [3, 4], [6, 8]]
        >>> ds.linear.MultiTaskElasticNet(alpha=0.1).fit(X, Y).coef_.round(2)
        array([[2.75, 0.  ],
               [3.67, 0.  ]])
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True  # In scikit-learn 1.6, the namesake takes only dense data.
        return tags

    def _penalty(self, shape: tuple[int, int]) -> Penalty:
        return MultiTask(shape)

    def _encode(self, inputs: Inputs, loss: Loss) -> tuple[Inputs, int]:
        if inputs.y.ndim == 1:
            raise ValueError("For mono-task outputs, use ElasticNet or Lasso")
        return super()._encode(inputs, loss)

    def _store_run(self, run: Run) -> None:
        super()._store_run(run)
        problem, self.dual_gap_ = run.problem, run.gap
        squares = float(np.sum(problem.mean(centred_targets(problem) ** 2)))
        self.eps_ = self.tol * squares * problem.all_rows

    def _store_model(self, w: Array, b: Array, dtype: Any) -> None:
        super()._store_model(w, b, dtype)
        self.coef_ = np.atleast_2d(self.coef_)


class MultiTaskLasso(MultiTaskElasticNet, linear_model.MultiTaskLasso):  # type: ignore[misc]
    """`MultiTaskElasticNet` without its L2 part (Obozinski, Taskar and Jordan, 2006).

    The arguments and attributes are those of `sklearn.linear_model.MultiTaskLasso`.

    Examples:
        >>> X, Y = [[0, 1], [1, 1], [2, 1]], [[0, 0], [3, 4], [6, 8]]
        >>> ds.linear.MultiTaskLasso(alpha=1).fit(X, Y).coef_.round(2)
        array([[2.1, 0. ],
               [2.8, 0. ]])
    """
