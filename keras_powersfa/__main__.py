"""Makes `python -m keras_powersfa` the same as `powersfa`."""

from keras_powersfa.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
