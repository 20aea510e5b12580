"""Makes `python -m keras_powersfa` the same as `powersfa`."""

import sys

from keras_powersfa.cli import main

if __name__ == "__main__":
    sys.exit(main())
