"""The solvers. `driver` runs them, in the order that `choice` gives."""
