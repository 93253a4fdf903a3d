"""Load generation: request schedules, and the worker processes that send requests and time the replies."""
