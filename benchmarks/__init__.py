"""The benchmarks. Run each as a module from the root of the checkout, such as `python -m benchmarks CORPUS`."""
