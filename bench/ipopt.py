"""IPOPT, as the casadi package ships it, on functions that CasADi evaluates and differentiates."""

import numpy as np


def solver(x, objective, constraints, **options):
    """Building it takes the derivatives. The solve that it returns does not include that time."""
    import casadi

    settings = {"print_level": 0, "sb": "yes", **options}
    problem = {"x": x, "f": objective, "g": constraints}
    quiet = {"print_time": False, "show_eval_warnings": False, "calc_lam_p": False}
    built = casadi.nlpsol("ipopt", "ipopt", problem, {"ipopt": settings, **quiet})

    def solve(start, bounds, limits):
        """x, whether IPOPT claims a solution, and its iterations."""
        found = built(x0=start, lbx=bounds[0], ubx=bounds[1], lbg=limits[0], ubg=limits[1])
        stats = built.stats()
        return np.ravel(found["x"].full()), stats["success"], stats["iter_count"]

    return solve
