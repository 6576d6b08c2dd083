"""What operators see: admin routes, metrics and the page."""
