"""`python -m envoi` is the `envoi` command."""

import sys

from envoi.cli import main

sys.exit(main())
