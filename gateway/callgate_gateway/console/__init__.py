"""The web console at /console: pages rendered on the server, with no script."""
