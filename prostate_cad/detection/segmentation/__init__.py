"""Methods that segment the gland and its zones on a T2."""
