"""Updating a part of a shared variable at the cost of that part.

See Note [Updates in place] in ``tensor/_patched.py``.
"""
