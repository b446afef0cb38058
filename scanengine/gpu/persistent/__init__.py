"""A whole loop as one kernel. ``plan.py`` has the stages in order."""
