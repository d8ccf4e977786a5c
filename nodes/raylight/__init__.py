"""The node for raylight, which spreads a model over several GPUs with Ray and xDiT."""
