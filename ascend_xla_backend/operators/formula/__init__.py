"""A function from text that nobody has vouched for.

The text is never compiled or executed. Its whole syntax tree is held against an allow-list, and
only then walked, with a bound on the steps and on every number and tuple that it makes.
"""
