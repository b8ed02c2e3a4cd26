"""`python -m oloproof.cli` is the `oloproof` command."""

from oloproof.cli import main

raise SystemExit(main())
