"""From steps to stored runs: planners, the executor, stop rules and sinks."""
