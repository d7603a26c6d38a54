"""Running a schedule: its native steps become a table, which one native loop runs on a pool of threads."""
