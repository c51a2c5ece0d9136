"""The `prostate-cad` command."""
