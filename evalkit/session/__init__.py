"""One invocation from start to end: joins the workload, the load, the store and the analysis."""
