"""The ways of getting from one point to the next. `choice` picks one from the arguments."""
