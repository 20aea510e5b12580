"""The experiments of Schüler, Hlynsson and Wiskott (2019), one module each.

Every experiment has a function `run_experiment(out, quick=False)`, which writes PNG figures and
`results.json` to the directory `out` and returns the contents of that file.
"""
