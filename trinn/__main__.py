"""Makes `python -m trinn` the same as `trinn`."""

import sys

from trinn.cli import main

sys.exit(main())
