import sys

from opdeck.cli import main

sys.exit(main())
