"""A linear problem is data, a loss and a penalty. Solvers ask each for what they need."""
