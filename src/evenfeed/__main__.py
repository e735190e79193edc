import sys

from evenfeed.tools import main

sys.exit(main())
