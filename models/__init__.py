"""The default model bundle and its model card."""
