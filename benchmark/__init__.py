"""Runs the scripts in cleanrl_style/ and forks of them, and compares their scores and speed."""
