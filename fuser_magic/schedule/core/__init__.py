"""Schedules and their transforms, whoever chooses them."""
