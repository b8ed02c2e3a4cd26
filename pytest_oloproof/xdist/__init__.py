"""Running under pytest-xdist: workers play, and the controller stores and decides."""
