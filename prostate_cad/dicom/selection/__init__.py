"""Selection of the series for each role, from headers alone."""
