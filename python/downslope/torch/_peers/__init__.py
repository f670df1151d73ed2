"""All that we use of other libraries beyond their public interfaces, in one module for each.

Such a name may go in any release. Each is looked up where it is first needed, and a missing one is
an error that names it. No other module may use one.
"""
