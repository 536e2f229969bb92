"""`python -m plainrlhf` is the command `plainrlhf`, also in a checkout."""

from plainrlhf import cli

cli.main()
