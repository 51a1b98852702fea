"""`mw-eval diff`: how an upgrade changes the predictions on unlabelled addresses."""
