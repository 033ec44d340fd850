"""What clients and the server share: messages, errors, scores, and what an item is."""
