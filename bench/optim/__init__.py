"""Optimizers, moving averages and schedules."""
