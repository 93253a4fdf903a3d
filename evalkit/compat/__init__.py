"""evalscope's flags and result files."""
