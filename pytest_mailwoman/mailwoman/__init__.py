"""Read Mailwoman's (upstream's) release spec, collections and audits, and write its verdict and outcome files."""
