"""`python -m pytest_mailwoman` is `mw-eval`."""

from pytest_mailwoman.cli import main

raise SystemExit(main())
