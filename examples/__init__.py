"""The offline example: two small models, and the script that trains them."""
