"""Schedules: when their ticks fall, and the scheduler that turns ticks into tasks."""
