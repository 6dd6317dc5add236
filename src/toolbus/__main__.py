"""`python -m toolbus`."""

from toolbus.cli import main

main()
