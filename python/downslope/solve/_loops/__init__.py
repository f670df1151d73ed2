"""The loops that repeat a method's steps, and decide when and why a run ends."""
