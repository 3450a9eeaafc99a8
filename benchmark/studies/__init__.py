"""The longer measurements behind the docs. Run each with `python -m gpu_benchmark.studies.NAME`."""
