"""Searches layouts, weight formats, batch budgets and drafts for the best way to serve traffic.

Compiling every candidate would take hours. So all are ranked by a roofline estimate, and the
leaders are timed from their Executables, which also corrects the estimates of the rest.
"""
