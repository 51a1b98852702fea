"""`mw-eval plan`: what a spec can establish on its collection, before a look is recorded."""
