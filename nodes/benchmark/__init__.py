"""The Attention Benchmark node: the model's attention shape, the measurements, and their table and chart."""
