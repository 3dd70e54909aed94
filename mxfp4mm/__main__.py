"""`python -m mxfp4mm`."""

import sys

from .cli.main import main

if __name__ == "__main__":
    sys.exit(main())
