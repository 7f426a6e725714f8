"""The HTTP service: routes and pages."""
