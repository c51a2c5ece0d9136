"""Model training on labelled cases, evaluation, and the papers' experiments."""
