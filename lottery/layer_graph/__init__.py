"""A network as a graph of sparse layers, from which the C exports and their sizes derive."""
