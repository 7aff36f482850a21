"""Our own three containers, and the header that they share."""
