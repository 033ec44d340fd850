"""The stages, the topology as data, and a request's way through them."""
