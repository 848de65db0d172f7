"""The work is in another module, since a spawned process cannot import this one."""

import sys

from benchmarks.operators.sweep import main

sys.exit(main())
