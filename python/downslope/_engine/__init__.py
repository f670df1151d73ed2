"""What every front end is built on: the rules, their settings, bound parameters and the plan.

This package is private. It is the only private part that other packages may import, and it imports
none of them.
"""
