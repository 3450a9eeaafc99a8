"""The longer measurements behind the docs. In a checkout, run each with `python -m gpu_benchmark.studies.NAME`."""
