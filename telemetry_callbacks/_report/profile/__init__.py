"""What `telemetry-callbacks profile` says about traces: figures, findings, text and a page."""
