"""Solvers, guidance and schedules."""
