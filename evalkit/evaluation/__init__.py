"""An eval's samples, their scoring, resuming and rescoring."""
