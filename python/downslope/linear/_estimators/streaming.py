"""An estimator's share of `partial_fit`: the stream that it keeps, and the model from it."""

import functools
import zlib
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from downslope._engine.checks import Array
from downslope._engine.lazy import lazy
from downslope.linear._estimators import inputs as reading
from downslope.linear._estimators.fitted import Estimator
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.stream import Stream
from downslope.linear._solvers.trainer import MinibatchSettings
from downslope.linear._solvers.wide_stream import WideStream, suits

DEFAULT_BATCH_SIZE = 32


class Streaming(Estimator):
    random_state: Any
    classes_: Array
    _stream: Stream | None = None
    _wide: WideStream | None = None  # If set, it holds the columns of `_stream`.

    def _store(self, coefficients: Array, intercepts: Array) -> None:
        raise NotImplementedError

    def __sklearn_is_fitted__(self) -> bool:
        return "coef_" in vars(self) or self._wide is not None

    @lazy
    def coef_(self) -> Any:
        """A wide stream writes its coefficients only when they are asked for."""
        if (wide := self._wide) is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute 'coef_'")
        own = self._draft()
        own._store(wide.coefficients(), wide.intercepts)
        wide.stream.checksum = own._checksum()
        return own.coef_

    def _to_data(self) -> dict[str, Any]:
        data = dict(vars(self))
        if (wide := data.pop("_wide", None)) is not None:
            data |= {"coef_": self.coef_, "_stream": wide.settled()}
        stream, duals = data.pop("_stream", None), data.pop("_duals", None)
        return {"attributes": data, "stream": stream and stream.to_data(), "duals": duals}

    def _from_data(self, data: dict[str, Any], version: int) -> None:
        super()._from_data({}, version)
        if version == 1:
            trainer, tuned_at = data.pop("_trainer", None), data.pop("_tuned_at", 0)
            self.__dict__.update(data)
            self._stream = trainer and Stream.from_format_1(trainer, tuned_at, self._checksum())
            return
        self.__dict__.update(data["attributes"])
        self._stream, self._duals = (
            data["stream"] and Stream.from_data(data["stream"]),
            data["duals"],
        )

    def _checksum(self) -> int:
        """Tells whether the caller has assigned or edited the model since we stored it."""
        rows = *np.atleast_2d(self.coef_), getattr(self, "intercept_", 0)
        parts = (np.ascontiguousarray(row, "<f8") for row in rows)  # No copy of a whole model.
        return functools.reduce(lambda value, part: zlib.crc32(part.data, value), parts, 0)

    def _check_streamed_classes(self, classes: Any) -> None:
        """Learns them from the first chunk's call."""
        if not hasattr(self, "classes_"):
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit")
            self.classes_ = reading.find_classes(np.asarray(classes))
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes={classes!r} is not the same as before: {self.classes_!r}")
        if isinstance(vars(self)["class_weight"], str):
            raise ValueError("class_weight='balanced' needs all the labels; give a dict instead")

    def _learn_chunk(self, problem: Problem, settings: MinibatchSettings) -> float:
        """One epoch, going on from `coef_` wherever that came from. Returns the objective."""
        stream, seed = self._stream or Stream(), reading.seed_from(self.random_state)
        with np.errstate(all="ignore"):
            assigned = self._is_assigned(stream)
            objective = None if assigned else self._learn_few_columns(problem, settings, seed)
            if objective is None:
                last = reading.last_model(self, problem)
                if (wide := self.__dict__.pop("_wide", None)) is not None:
                    stream = wide.settled()
                model, objective = stream.learn(problem, settings, last, assigned, seed)
                self._store(*problem.data.unpack(model))
                self._stream, stream.checksum = stream, self._checksum()
        return objective

    def _is_assigned(self, stream: Stream) -> bool:
        """Whether the model is not the one that the stream has left."""
        if "coef_" in vars(self):
            return self._checksum() != stream.checksum
        wide = self._wide
        return wide is not None and not np.array_equal(np.ravel(self.intercept_), wide.intercepts)

    def _learn_few_columns(
        self, problem: Problem, settings: MinibatchSettings, seed: int
    ) -> float | None:
        """Returns the objective, or None if the chunk has to reach every column."""
        stream, wide = self._stream, self._wide
        if (
            stream is None
            or not suits(stream, problem, settings)
            or (wide and wide.penalty != problem.penalty)
        ):
            return None
        wide = wide or WideStream(stream, problem.penalty)
        if (objective := wide.learn(problem, settings, seed)) is not None:
            self._store(np.empty((problem.outputs, 0)), wide.intercepts)
            self._wide, self._stream, wide.stream.checksum = wide, wide.stream, None
            del self.coef_
        return objective

    def _scores(self, X: Any, offset: Any) -> Array:
        check_is_fitted(self)
        data = reading.read_features(self, X)
        if (
            "coef_" not in vars(self)
            and self._wide
            and data.is_sparse
            and data.stored < data.columns
        ):
            data, columns = data.compressed()
            coefficients = self._wide.coefficients(columns)
        else:
            coefficients = np.atleast_2d(self.coef_)
        if coefficients.shape[1] != data.columns:
            raise ValueError(
                f"X has {data.columns} features, but coef_ has {coefficients.shape[1]}"
            )
        offsets = reading.offsets_for(reading.read_offsets(offset, data.rows), len(coefficients))
        scores = data.scores(coefficients, np.broadcast_to(self.intercept_, len(coefficients)))
        return scores if offsets is None else scores + offsets
