import sys

from nbtoolkit.cli import main

sys.exit(main())
