"""Schedules and their transforms, shared by the automatic schedulers and schedules by hand."""
