"""Loading of the selected series into a `Scan`."""
