"""Judging each step, and undoing a bad one."""
