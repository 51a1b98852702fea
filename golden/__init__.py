"""The bundled collection, and the script that builds it."""
