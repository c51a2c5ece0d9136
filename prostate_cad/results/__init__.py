"""The result document, its findings and its text report."""
