"""Pharmacokinetic maps from a DCE series. `maps.fit_kinetics` is the entry point."""
