"""Drawing: labels on images, charts, and the report page. Internal."""
