"""Visualization: labelled images, charts and the HTML report."""
