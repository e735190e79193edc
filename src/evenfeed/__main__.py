import sys

from evenfeed.cli import main

sys.exit(main())
