"""Training columns over a quantised base, whose layers are black boxes that are never written."""
