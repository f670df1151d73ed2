"""The ways in which a run ends, each with what the caller can do about it."""

from downslope.solve._tracking.result import Status, Verdict

NON_FINITE = Verdict(
    Status.NON_FINITE,
    "The objective, its gradient or a constraint is NaN or infinite at the start. "
    "Check them there, or start elsewhere.",
)
UNBOUNDED = Verdict(
    Status.DIVERGED,
    "The objective seems to be unbounded below. Check its sign, or add a penalty or a set.",
)
OVERSHOT = Verdict(
    Status.DIVERGED,
    "The steps diverged. Lower lr, or leave it out so that the step length is chosen for you.",
)
WRONG_GRADIENT = Verdict(
    Status.WRONG_GRADIENT,
    "The gradient does not match the function at x. Find the fault with "
    "ds.diagnostics.check_gradient, or leave jac out. A jac_sparsity may lack an entry.",
)
STALLED = Verdict(
    Status.STALLED,
    "The run stalled: no step lowers the objective, yet the gradient has not vanished. The "
    "variables may differ too much in size; give x_scale or jac.",
)
KINKED = Verdict(
    Status.STALLED,
    "The run stalled at a kink, as from abs or max, where no gradient can show a minimum. x is the "
    "best point seen. Use l1=, smooth the kink, or state it as constraints.",
)
NOISY = Verdict(
    Status.STALLED,
    "The run stalled in the noise of the objective, as from rounding, an integrator's tolerance or "
    "random numbers. x is the best point seen. Compute it more exactly, or use ds.train.",
)
CRAWLED = Verdict(
    Status.STALLED,
    "The run stalled: its steps are within the tolerance, but the gradient has barely changed. "
    "Raise lr, or tighten the tolerance.",
)
UNCERTIFIED = Verdict(
    Status.STALLED,
    "The subgradient steps have stopped improving. x is the best point seen, but this method "
    "cannot prove a minimum; give a rule such as ds.stop.TargetValue to say what is enough.",
)
STATIONARY = Verdict(Status.CONVERGED, "The gradient has vanished, within the tolerance.")
WITHIN_SCIPYS = Verdict(
    Status.CONVERGED, "The gradient, or the change in the objective, is within the tolerance."
)
AT_PRECISION = Verdict(Status.CONVERGED, "x is a minimum, as nearly as rounding can show.")
AS_ROUGHNESS_ALLOWS = Verdict(
    Status.CONVERGED, "x is a minimum, as nearly as the noise or the kinks in the residuals allow."
)
OPTIMAL = Verdict(Status.CONVERGED, "The optimality conditions hold, within the tolerance.")
INFEASIBLE = Verdict(
    Status.INFEASIBLE,
    "The constraints could not be met: their violation stopped falling. Check that they and the "
    "set have a point in common; if they are not convex, start elsewhere.",
)


def is_rough(message: str) -> bool:
    """Whether a result with this message has stalled on a function that is not smooth."""
    return message in (KINKED.message, NOISY.message)
