"""What is minimized: the caller's functions, their derivatives, the set and the scales."""
