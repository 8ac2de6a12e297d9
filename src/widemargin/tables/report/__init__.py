"""A model's summary, as text for a terminal and as an HTML page."""
