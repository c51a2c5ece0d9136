"""A procedurally generated prostate MRI study, for demonstrations and tests."""
