"""Feature extractors shared by the families."""
