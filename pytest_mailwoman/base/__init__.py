"""Domain-independent utilities: errors, limits, files, readers, arrays, text, HTTP and concurrency."""
