"""What a run records and returns, and the stopping rules that read it."""
