"""A primal-dual barrier method with a filter line search (Wächter and Biegler, 2006).

The comments give the numbers of that paper's sections and equations, and the constants are its own
unless they give a reason. `_loops/interior.py` runs the steps, and judges them.
"""
