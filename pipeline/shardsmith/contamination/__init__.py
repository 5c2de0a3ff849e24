"""`decontaminate`: find the documents that hold items of benchmarks."""
