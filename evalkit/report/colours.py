"""The colours of the report's charts and the viewer's."""

# Told apart with colour blindness, and legible on white and on black.
COLOURS = ("#2f7ed8", "#e08214", "#1a9e77", "#c660a8", "#8a7ad6", "#a6761d", "#56b4e9", "#888888")
RED, GREY = "#dd4444", "#888888"
CAUSE_COLOURS = {  # ordinary steps come first, since the other causes are drawn over a reply
    "batch": "#a9c7e8",
    "queue": COLOURS[1],
    "prefill": COLOURS[2],
    "other_prefill": COLOURS[3],
    "preemption": "#5b3fb5",
    "stall": "#8c510a",
    "client": "#d4c21a",
    "unexplained": "#66707c",
}
