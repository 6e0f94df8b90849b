"""One short file per algorithm, and the minibatch loop that they share."""
