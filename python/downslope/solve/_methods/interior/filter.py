"""The filter, which accepts a step that lowers either the violation or the merit (section 2.3)."""

from downslope.solve._methods.interior.form import Iterate

# The margins by which the two must fall, as shares of the violation, and Armijo's constant.
_VIOLATION_MARGIN, _MERIT_MARGIN, _ARMIJO = 1e-5, 1e-8, 1e-8
# The exponents of the switching condition (equation 19).
_SLOPE_POWER, _VIOLATION_POWER = 2.3, 1.1
# Multiples of the first violation: no iterate exceeds one, and below the other it counts as small.
_MOST_VIOLATION, _SMALL_VIOLATION = 1e4, 1e-4
_SHARE_OF_SHORTEST = 0.05  # Of the length below which no condition can hold (equation 23).
_STEEPEST = 1e100  # Its power does not overflow.


class Filter:
    def __init__(self, first_violation: float) -> None:
        unit = max(first_violation, 1)
        self._most, self._small = _MOST_VIOLATION * unit, _SMALL_VIOLATION * unit
        self._entries: list[tuple[float, float]] = []

    def clear(self) -> None:
        self._entries.clear()

    def begin(self, start: Iterate, mu: float, slope: float, noise: float) -> None:
        """Begin a search. `slope` is the merit's along the step, and `noise` is its error."""
        self._mu, self._slope, self._noise = mu, slope, noise
        self._merit, self._violation = start.merit(mu), start.violation
        # Beyond this length, the step promises enough that the merit is asked to fall.
        self._switch = float("inf")
        if slope < 0:
            fall = min(max(-slope, 1 / _STEEPEST), _STEEPEST) ** _SLOPE_POWER
            self._switch = min(start.violation, _STEEPEST) ** _VIOLATION_POWER / fall

    def shortest_length(self) -> float:
        length = _VIOLATION_MARGIN
        if self._slope < 0:
            length = min(length, _MERIT_MARGIN * self._violation / -self._slope)
        if self._violation <= self._small:
            length = min(length, self._switch)
        return _SHARE_OF_SHORTEST * length

    def admits(self, trial: Iterate) -> bool:
        """Whether no earlier iterate is better in both respects."""
        merit = trial.merit(self._mu) - self._noise
        return trial.violation <= self._most and all(
            trial.violation < violation or merit < other for violation, other in self._entries
        )

    def accepts(self, trial: Iterate, length: float) -> bool:
        """If so, it remembers the start, unless the step has lowered the merit as promised."""
        if not (trial.evaluation.is_finite and self.admits(trial)):
            return False
        change = trial.merit(self._mu) - self._merit - self._noise
        is_descent = length > self._switch and change <= _ARMIJO * length * self._slope
        if length > self._switch and self._violation <= self._small:
            return is_descent
        is_nearer = trial.violation < (1 - _VIOLATION_MARGIN) * self._violation
        if not (is_nearer or change <= -_MERIT_MARGIN * self._violation):
            return False
        if not is_descent:
            self.remember_start()
        return True

    def remember_start(self) -> None:
        violation = (1 - _VIOLATION_MARGIN) * self._violation
        merit = self._merit - _MERIT_MARGIN * self._violation
        kept = [entry for entry in self._entries if entry[0] < violation or entry[1] < merit]
        self._entries = [*kept, (violation, merit)]
