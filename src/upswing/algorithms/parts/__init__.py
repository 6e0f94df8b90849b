"""The parts that algorithms are built from: the batch, the advantage, loss terms, phases and optimisers."""
