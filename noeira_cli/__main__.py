"""`python -m noeira_cli`."""

import sys

from noeira_cli.cli import main

if __name__ == "__main__":
    sys.exit(main())
